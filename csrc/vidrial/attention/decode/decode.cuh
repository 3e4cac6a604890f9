// Attention for a few queries, which is bound by reading the keys and values. The queries of all
// the heads that share a key head make the rows of one tile, and the keys are split among the
// blocks. Of the blocks that share a row, the last to finish merges their parts.
#pragma once

#include <vidrial/attention/decode/tasks.cuh>

namespace vidrial::attention {

template <class Config>
struct DecodeConsumer {
  using L = DecodeLayouts<Config>;
  using T = typename L::T;
  using P = typename L::P;

  const typename L::Queries& q;
  const typename L::Outputs& out;
  const Global<float, 3>& lse;
  const typename L::PartialResults& partial;
  const DecodeTasks<Config>& tasks;
  const typename L::Source& source;
  const ScoreMods<Config> mods;
  const typename L::Sink sinks;
  const float scale;
  typename L::QueryTile& queries;
  PipelineConsumer<typename L::KeyPipeline> keys;
  PipelineConsumer<typename L::ValuePipeline> values;

  VIDRIAL_FN void run(const DecodeTask& task) {
    MmaFragment<T, Config::head_size> folded;  // no tensor map can fold any number of heads
    load(folded, q.folded(task.batch, task.heads, task.queries));
    const Counter counter(tasks.sequences.counters, task.piece.first_block, task.piece.parts);
    const bool split = task.piece.parts > 1, leader = P::thread() == 0;
    if (split && leader) counter.open();
    const bool spoiled = source.template lacks_any<8>(
        task.batch, {max(task.keys.begin, task.first_seen), min(task.keys.end, task.band.cols)});

    sync_warpgroup(0);
    store(query_tile(), folded);
    arch::fence_shared_for_async();
    sync_warpgroup(0);

    typename L::Output output;
    auto sums = attend(task, output);
    if (spoiled) sums.total = PerRow<float, P>(not_a_number);
    if (!split) return write(task, 0, output, sums);

    const auto part = part_of(task, task.piece.part());
    store_part(part, output);
    store_rows<P>(part.from(0, Config::value_size), sums.running_max);
    store_rows<P>(part.from(0, Config::value_size + 1), sums.total);
    sync_warpgroup(0);
    if (!sync_warpgroup(0, leader && counter.arrive())) return;
    const int rows = task.heads.size() * q.size(2);
    for (int row = 0; row < rows; row += L::Merged::Partition::rows) merge(task, row);
  }

 private:
  VIDRIAL_FN auto query_tile() const {
    return queries.view().template first_cols<Config::head_size>();
  }

  VIDRIAL_FN auto attend(const DecodeTask& task, typename L::Output& output) {
    OnlineSoftmax<P> softmax(scale);
    softmax.clear();
    const auto mask_rows = tasks.mask.template rows<P>(task.batch, task.heads, task.queries);
    fill(output, 0.f);
    MmaFragment<T, L::key_tile> weights;
    const auto start_values = [&] {
      values.wait();
      gemm_add(output, weights,
               values.tile().template first_cols<Config::value_size>().transposed());
    };
    const auto finish_values = [&] { gemm_wait(output), values.pop_unfenced(); };

    // Finds a tile's weights. With `overlap`, the values of the tile before are added meanwhile.
    const auto weigh = [&](int place, bool overlap) __attribute__((always_inline)) {
      const int col = tasks.mask.key_at(task.batch, place);
      typename L::Scores scores;
      keys.wait();
      gemm(scores, query_tile(), keys.tile().template first_cols<Config::head_size>());
      const auto words = tasks.mask.template fetch<P>(mask_rows, col);
      if (overlap) start_values(), gemm_wait<1>(scores);
      else gemm_wait(scores);
      keys.pop_unfenced();

      const ScoreTile<false> tile{task.batch,
                                  task.heads.begin,
                                  {0, col},
                                  task.band.upper - tasks.upper,
                                  unsigned(task.heads.size())};
      mods.apply(scores, tile);
      tasks.mask.apply(scores, words, tile);
      task.band.hide_outside(scores, tile.corner, tile.fold);
      softmax.extend(scores);
      if (overlap) finish_values();
      softmax.rescale(output);
      weights = convert<T>(scores);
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
    return softmax.sums();
  }

  VIDRIAL_FN auto part_of(const DecodeTask& task, int part) const {
    const Range rows{0, task.heads.size() * task.queries};
    return rows_of(partial.matrix(task.piece.first_slot() + part), rows);
  }

  // As `store`, but with one address for each row. One for each pair would spill at large sizes.
  static VIDRIAL_FN void store_part(GlobalView<float, 4> part, const typename L::Output& output) {
    using O = typename L::Output::Partition;
    const auto own = part.from(O::origin().row, O::origin().col);
    unroll<O::values / 2>([&](int pair) {
      const Place p = O::offset(2 * pair);
      const uint32_t words[] = {output.words()[2 * pair], output.words()[2 * pair + 1]};
      arch::store_words_if(p.row < own.rows, &own[p], words);
    });
  }

  // A softmax over the parts' maxima, of which each lane takes one. The order is fixed, so the
  // bits never vary.
  VIDRIAL_FN void merge(const DecodeTask& task, int row) const {
    using M = typename L::Merged::Partition;
    using Number = PerRow<float, M>;
    constexpr int together = L::parts_together;
    const auto first_part = part_of(task, 0).from(row);
    const int parts = first_part.contains({M::origin().row, 0}) ? task.piece.parts : 0;
    const int64_t stride = &part_of(task, 1)[{0, 0}] - &part_of(task, 0)[{0, 0}];
    typename L::Merged output;
    fill(output, 0.f);
    float running_max = -infinity, total = 0;

    for (int first = 0; first < parts; first += together) {
      typename L::Merged outputs[together];
      unroll<together>([&](int i) {
        auto part = first_part;
        part.origin += (first + i) * stride, part.rows = first + i < parts ? M::rows : 0;
        load(outputs[i], part);
      });
      const int own = first + lane_index();
      const bool present = lane_index() < together && own < parts;
      const float* sums = &first_part[{M::origin().row, Config::value_size}] + own * stride;
      const float own_max = present ? sums[0] : -infinity, own_total = present ? sums[1] : 0;

      const float top = combine_threads<M>(Number(fmaxf(running_max, own_max)), Max{}).values[0];
      const auto weight_of = [&](float x) {
        return x == -infinity ? 0 : fast_exp2((x - top) * scale);
      };
      const float weight = weight_of(own_max);
      scale_rows(output, Number(weight_of(running_max)));
      total = total * weight_of(running_max) + own_total * weight, running_max = top;
      unroll<together>([&](int i) {
        const float factor = __shfl_sync(~0u, weight, i);
        for_each_element<M>([&](Element e) { output[e] += factor * outputs[i][e]; });
      });
    }
    write(task, row, output, {Number(running_max), combine_threads<M>(Number(total), Sum{})});
  }

  template <class R>
  VIDRIAL_FN void write(const DecodeTask& task, int first_row, Fragment<float, R>& output,
                        const RowSums<R::slots>& sums) const {
    auto totals = OnlineSoftmax<R>(scale).totals(sums);
    sinks.template join<R>(totals, scale, [&](int row) {
      return task.heads.begin + (first_row + row) % task.heads.size();
    });
    scale_rows(output, totals.reciprocal);

    const int live_rows = task.heads.size() * task.queries - first_row;
    fill_from_column(output, 0.f, [&](int row) { return row < live_rows ? R::cols : 0; });
    store(out.folded(task.batch, task.heads, out.size(2)).from(first_row), convert<T>(output));
    if (!lse) return;
    for_each_row<R>([&](Element e) {
      if (place_of<R>(e).row >= live_rows) totals.log_sum_exp[e] = -infinity;
    });
    store_rows<R>(lse.folded(task.batch, task.heads, out.size(2)).from(first_row),
                  totals.log_sum_exp);
  }
};

// Lets a producer have only so many loads in flight, however many of its stages are free.
template <class Pipeline, int Loads>
class LoadThrottle {
  static constexpr int stages = cuda::std::extent_v<decltype(Pipeline::tiles)>;
  PipelineConsumer<Pipeline> earlier;

 public:
  // It starts in the lap before the first, whose phases count as complete.
  VIDRIAL_FN explicit LoadThrottle(Pipeline& pipeline) : earlier(pipeline, 2 * stages - Loads) {}

  // Before each push.
  VIDRIAL_FN void wait() {
    if constexpr (Loads < stages) earlier.wait(), earlier.advance();
  }
};

template <class Config>
struct Decode : DecodeLayouts<Config> {
  using L = DecodeLayouts<Config>;
  static constexpr int threads = L::Roles::threads;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Outputs& out, const Global<float, 3>& lse,
                             const typename L::PartialResults& partial, const SinkLogits& sinks,
                             const ScoreMods<Config>& mods, float exponent_scale,
                             const DecodeTasks<Config>& tasks, const typename L::Source& source) {
    if (threadIdx.x == 0) {
      k.prefetch_map(), v.prefetch_map();
      shared.keys.init(L::Roles::consumer_warps), shared.values.init(L::Roles::consumer_warps);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const auto produce = [&] {
      PipelineProducer keys(shared.keys);
      PipelineProducer values(shared.values);
      LoadThrottle<typename L::KeyPipeline, L::tiles_in_flight> key_throttle(shared.keys);
      LoadThrottle<typename L::ValuePipeline, L::tiles_in_flight> value_throttle(shared.values);
      // Each fold reads the keys again, and sequences may share pages.
      const Reuse reuse = tasks.folds > 1 || Config::page_rows ? Reuse::likely : Reuse::never;
      tasks.for_each([&](const DecodeTask& task) {
        const Range live{0, task.band.cols};
        for (int place = task.keys.begin; place < task.keys.end; place += L::key_tile) {
          const int col = tasks.mask.key_at(task.batch, place);
          const auto tile = source.template locate<typename L::Keys>(task.batch, live, col);
          key_throttle.wait(), source.push(keys, k, tile, task.key_head, NoMetadata{}, reuse);
          value_throttle.wait(), source.push(values, v, tile, task.key_head, NoMetadata{}, reuse);
        }
      });
    };
    L::Roles::split(produce, [&](int) {
      PipelineConsumer<typename L::KeyPipeline> keys(shared.keys);
      PipelineConsumer<typename L::ValuePipeline> values(shared.values);
      DecodeConsumer<Config> consumer{q,      out,   lse,     partial,        tasks,
                                      source, mods,  {sinks}, exponent_scale, shared.queries,
                                      keys,   values};
      tasks.for_each([&](const DecodeTask& task) { consumer.run(task), __syncwarp(); });
    });
  }
};

}  // namespace vidrial::attention
