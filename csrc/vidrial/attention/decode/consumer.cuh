// A warpgroup of decode, and its loop over a task's keys.
//
// Wide values are split by columns between two warpgroups. With `share_weights` only the first
// finds the scores, as in FlashMLA.
#pragma once

#include <vidrial/attention/decode/epilogue.cuh>

namespace vidrial::attention {

template <class Config>
struct DecodeConsumer {
  using L = DecodeLayouts<Config>;
  using T = typename L::T;
  using Operand = OperandType<Config>;
  using P = typename L::P;

  const typename L::Queries& q;
  const DecodeEpilogue<Config> epilogue;
  const DecodeTasks<Config>& tasks;
  const typename L::Source& source;
  const ScoreMods<Config> mods;
  const float scale;
  typename L::QueryTile& queries;
  PipelineConsumer<typename L::KeyPipeline> keys;
  PipelineConsumer<typename L::ValuePipeline> values;
  const typename L::Exchange exchange;
  const int warpgroup;

  VIDRIAL_FN void run(const DecodeTask& task) {
    // No tensor map can fold any number of heads.
    typename L::QueryPart folded[query_loads];
    unroll<query_loads>([&](int i) {
      load(folded[i],
           q.folded(task.batch, task.heads, task.queries).from(0, query_group(i) * query_cols));
    });
    const Counter counter(tasks.sequences.counters, tasks.interleaved(task.piece.first_block),
                          task.piece.parts);
    const bool split = task.piece.parts > 1,
               leader = warpgroup == 0 && threadIdx.x % warpgroup_threads == 0;
    if (split && leader) counter.open();
    const bool spoiled = source.template lacks_any<8>(
        task.batch, {max(task.keys.begin, task.first_seen), min(task.keys.end, task.band.cols)});

    sync_consumers();
    typename L::Output output;
    RowSums<P::slots> sums;
    if constexpr (Config::by_warps) sums = attend_by_warps(task, folded[0], output);
    else share_queries(folded), sums = sum_values(task, output);
    if (spoiled) sums.total = PerRow<float, P>(not_a_number);

    const bool has_result = !Config::by_warps || L::Warps::warp() == 0;
    if (!split) return has_result ? epilogue.write(task, 0, output, sums) : void();
    const auto part = epilogue.part_of(task, task.piece.part());
    if (has_result) epilogue.store_part(part.from(0, epilogue.first_col()), output);
    if (has_result && warpgroup == 0) {
      store_rows<P>(part.from(0, Config::value_size), sums.running_max);
      store_rows<P>(part.from(0, Config::value_size + 1), sums.total);
    }
    sync_consumers();
    if (!sync_consumers(leader && counter.arrive())) return;
    const int rows = task.heads.size() * q.size(2);
    for (int row = 0; row < rows; row += L::Merged::Partition::rows) epilogue.merge(task, row);
  }

 private:
  static constexpr int query_cols = L::QueryPart::Partition::cols;
  static constexpr int query_groups = Config::head_size / query_cols;
  static constexpr int query_loads = ceil_div(query_groups, L::warpgroups);

  VIDRIAL_FN int query_group(int load) const { return load * L::warpgroups + warpgroup; }

  // As sync_warpgroup, and on its barrier.
  static VIDRIAL_FN bool sync_consumers(bool condition = false) {
    return arch::named_barrier_any(8, L::warpgroups * warpgroup_threads, condition);
  }

  // A product of floats reads its tile with ordinary loads.
  static VIDRIAL_FN void pop(auto& pipeline) {
    is_half<T> ? pipeline.pop_unfenced() : pipeline.pop();
  }

  // As col_group, but the view's width need not be a multiple of Count.
  template <int Count, class View>
  static VIDRIAL_FN auto columns(View view, int group) {
    view.origin += View::bytes_to(0, group * Count);
    return view.template first_cols<Count>();
  }

  VIDRIAL_FN auto query_tile() const {
    return queries.view().template first_cols<Config::head_size>();
  }

  VIDRIAL_FN auto value_tile() const {
    return columns<L::output_cols>(values.tile(), warpgroup).transposed();
  }

  VIDRIAL_FN void share_queries(const typename L::QueryPart* folded) {
    unroll<query_loads>([&](int i) {
      if (query_group(i) < query_groups)
        store(columns<query_cols>(query_tile(), query_group(i)), folded[i]);
    });
    arch::fence_shared_for_async();
    sync_consumers();
  }

  // From products to what the softmax takes. `words` are the mask's.
  VIDRIAL_FN void apply(typename L::Scores& scores, const DecodeTask& task, int col,
                        const auto& words) const {
    const ScoreTile<false> tile{task.batch,
                                task.heads.begin,
                                {0, col},
                                task.band.upper - tasks.upper,
                                unsigned(task.heads.size())};
    mods.apply(scores, tile);
    tasks.mask.apply(scores, words, tile);
    task.band.hide_outside(scores, tile.corner, tile.fold);
  }

  VIDRIAL_FN auto attend_by_warps(const DecodeTask& task, const typename L::QueryPart& folded,
                                  typename L::Output& output) {
    const typename L::Warps warps(folded, source.scales.of_keys(task.heads.begin));
    OnlineSoftmax<P> softmax(scale);
    softmax.clear(), fill(output, 0.f);
    const auto mask_rows = tasks.mask.template rows<P>(task.batch, task.heads, task.queries);
    for (int place = uniform(task.keys.begin), end = uniform(task.keys.end); place < end;
         place += L::key_tile) {
      const int col = place + warps.warp() * P::cols;
      const auto words = tasks.mask.template fetch<P>(mask_rows, col);
      keys.wait();
      auto scores = warps.scores(keys.tile());
      keys.pop();
      apply(scores, task, col, words);
      softmax.extend(scores), softmax.rescale(output);
      values.wait();
      warps.add_values(output, scores, values.tile());
      values.pop();
    }
    auto sums = softmax.sums();
    warps.combine(queries, output, sums, scale, [] { sync_consumers(); });
    return sums;
  }

  VIDRIAL_FN RowSums<P::slots> sum_values(const DecodeTask& task, typename L::Output& output) {
    if constexpr (Config::share_weights) {
      if (warpgroup > 0) return follow(task, output);
    }
    return attend(task, output);
  }

  // For the warpgroup that is sent its weights.
  VIDRIAL_FN RowSums<P::slots> follow(const DecodeTask& task, typename L::Output& output) {
    fill(output, 0.f);
    for (int place = uniform(task.keys.begin), end = uniform(task.keys.end); place < end;
         place += L::key_tile) {
      MmaFragment<T, L::key_tile> weights;
      values.wait();
      exchange.receive(weights, output);
      gemm_add(output, weights, value_tile());
      gemm_wait(output), pop(values);
    }
    return exchange.receive_sums();
  }

  VIDRIAL_FN auto attend(const DecodeTask& task, typename L::Output& output) {
    OnlineSoftmax<P> softmax(scale);
    softmax.clear();
    const auto mask_rows = tasks.mask.template rows<P>(task.batch, task.heads, task.queries);
    fill(output, 0.f);
    MmaFragment<Operand, L::key_tile> weights;
    auto key_scale = convert_queries<Operand>(query_tile(), warpgroup);
    for_each_row<P>(
        [&](Element row) { key_scale[row] *= source.scales.of_keys(task.heads.begin); });
    const auto start_values = [&] {
      if constexpr (!Config::latent) values.wait();
      gemm_add(output, weights, value_tile());
    };
    const auto finish_values = [&] { gemm_wait(output), pop(values); };

    // Finds a tile's weights. With `overlap`, the values of the tile before are added meanwhile.
    const auto weigh = [&](int place, bool overlap) __attribute__((always_inline)) {
      const int col = tasks.mask.key_at(task.batch, place);
      typename L::Scores scores;
      keys.wait();
      gemm(scores, viewed_as<Operand>(query_tile()),
           keys.tile().template first_cols<Config::head_size>());
      const auto words = tasks.mask.template fetch<P>(mask_rows, col);
      if (overlap) start_values(), gemm_wait<1>(scores);
      else gemm_wait(scores);
      Config::latent ? keys.advance() : pop(keys);  // latents go when their values are added

      if constexpr (L::widens) scale_rows(scores, key_scale);
      apply(scores, task, col, words);
      softmax.extend(scores);
      if (overlap) finish_values();
      softmax.rescale(output);
      weights = convert<Operand>(scores);
      exchange.send(weights, softmax);
    };

    int place = uniform(task.keys.begin);
    const int end = uniform(task.keys.end);
    if constexpr (L::overlap) {
      weigh(place, false);
      while ((place += L::key_tile) < end) weigh(place, true);
      start_values(), finish_values();
    } else {
      for (; place < end; place += L::key_tile)
        weigh(place, false), start_values(), finish_values();
    }
    const auto sums = softmax.sums();
    exchange.send(sums);
    return sums;
  }
};

}  // namespace vidrial::attention
