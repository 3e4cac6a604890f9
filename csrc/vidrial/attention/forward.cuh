// Attention forward on Hopper: a persistent grid, in which one thread of a block streams tiles in
// by TMA, and each consumer warpgroup computes softmax(Q K^T) V for 64 queries at a time.
#pragma once

#include <vidrial/attention/forward_layouts.cuh>
#include <vidrial/attention/softmax.cuh>

namespace vidrial::attention {

template <class Config>
class ForwardConsumer {
  using L = ForwardLayouts<Config>;
  using T = typename L::T;
  using Softmax = OnlineSoftmax<typename L::Scores::Partition>;

 public:
  VIDRIAL_FN ForwardConsumer(typename L::Shared& shared, int warpgroup,
                             const typename L::Outputs& out, const typename L::LogSumExps& lse,
                             typename L::Band band, float scale)
      : shared(shared),
        warpgroup(warpgroup),
        out(out),
        lse(lse),
        band(band),
        queries(shared.queries, warpgroup),
        keys(shared.keys),
        values(shared.values),
        turns(warpgroup),
        softmax(scale) {}

  // Each step multiplies out the scores of one key tile and adds the values of the tile before.
  // The steps run on from one piece of work into the next, so the tensor cores never drain.
  // Key tiles come last to first, which puts the ones that need masking at the start.
  VIDRIAL_FN void run() {
    Work work = next_work();
    start_scores();
    finish_scores<0>(work, work.key_tiles - 1);
    softmax.start(scores);
    weights = convert<T>(scores);
    fill(output, 0.f);

    while (true) {
      for (int tile = work.key_tiles - 2; tile >= 0; --tile) {
        step(work, tile, [&] { softmax.extend(scores); });
        weights = convert<T>(scores);
        softmax.rescale(output);
      }
      const Work next = next_work();
      if (next.key_tiles == 0) break;

      const Softmax finished = softmax;
      step(next, next.key_tiles - 1, [&] { softmax.start(scores); });
      weights = convert<T>(scores);
      write(work, finished.totals());
      fill(output, 0.f);
      work = next;
    }

    start_values();
    finish_values();
    write(work, softmax.totals());
    if constexpr (Config::staged_output) arch::tma_wait_for_store_reads();
  }

 private:
  template <class F>
  VIDRIAL_FN void step(const Work& work, int tile, F&& weigh_scores) {
    turns.wait();
    if constexpr (Config::overlap) {
      start_scores();
      start_values();
      turns.pass();
      finish_scores<1>(work, tile);
      weigh_scores();
      finish_values();
    } else {
      // The weights are dead before the scores exist, which leaves registers for larger tiles.
      start_values();
      finish_values();
      start_scores();
      turns.pass();
      finish_scores<0>(work, tile);
      weigh_scores();
    }
  }

  VIDRIAL_FN auto query_tile() const {
    return queries.tile().template first_cols<Config::head_size>();
  }

  VIDRIAL_FN Work next_work() {
    queries.wait();
    Work work = queries.note();
    work.row = uniform(work.row), work.key_tiles = uniform(work.key_tiles);
    if constexpr (Config::queries_in_registers) {
      load(held_queries, query_tile());
      queries.pop();
    }
    return work;
  }

  VIDRIAL_FN void start_scores() {
    keys.wait();
    const auto key_tile = keys.tile().template first_cols<Config::head_size>();
    if constexpr (Config::queries_in_registers) {
      gemm(scores, held_queries, key_tile);
    } else {
      gemm(scores, query_tile(), key_tile);
    }
  }

  template <int Later>
  VIDRIAL_FN void finish_scores(const Work& work, int tile) {
    gemm_wait<Later>(scores);
    keys.pop();
    if (!Config::queries_in_registers && tile == 0) queries.pop();
    const int first_key = tile * L::key_tile;
    if (first_key + L::key_tile > band.key_end(work.row)) {
      fill_from_column(scores, -infinity,
                       [&](int row) { return band.key_end(work.row + row) - first_key; });
    }
  }

  VIDRIAL_FN void start_values() {
    values.wait();
    gemm_add(output, weights, values.tile().template first_cols<Config::value_size>().transposed());
  }

  VIDRIAL_FN void finish_values() {
    gemm_wait(output);
    values.pop();
  }

  VIDRIAL_FN void write(const Work& work, const typename Softmax::Totals& totals) {
    scale_rows(output, totals.reciprocal);
    if constexpr (Config::staged_output) {
      // Each warp sends off its own rows, so none waits for another.
      const auto tile = shared.outputs[warpgroup].view();
      const int warp = warp_index() % (mma_rows / L::warp_rows);
      arch::tma_wait_for_store_reads();
      __syncwarp();
      store(tile.template first_cols<Config::value_size>(), convert<T>(output));
      arch::fence_shared_for_async();
      __syncwarp();
      if (arch::elect_one()) {
        out.store({work.batch, work.head, work.row + warp * L::warp_rows, 0},
                  tile.template row_group<L::warp_rows>(warp));
      }
    } else {
      store(out.matrix(work.batch, work.head).from(work.row), widen(convert<T>(output)));
    }
    if (lse) {
      store_rows<typename L::Scores::Partition>(lse.column(work.batch, work.head).from(work.row),
                                                totals.log_sum_exp);
    }
    __syncwarp();  // or the compiler takes the main loop for divergent, and slows it
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Outputs& out;
  const typename L::LogSumExps& lse;
  const typename L::Band band;
  RingReader<typename L::QueryRing, Config::warpgroups> queries;
  RingReader<typename L::KeyRing> keys;
  RingReader<typename L::ValueRing> values;
  const Turns<Config::take_turns ? Config::warpgroups : 1> turns;

  typename L::QueryFragment held_queries;
  typename L::Scores scores;
  typename L::Weights weights;
  typename L::Output output;
  Softmax softmax;
};

template <class Config>
struct Forward : ForwardLayouts<Config> {
  using L = ForwardLayouts<Config>;
  static constexpr int threads = L::Team::threads;

  // `scale` is positive and includes log2(e). Under a causal band, query 0 stands at `diagonal`.
  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Outputs& out, const typename L::LogSumExps& lse,
                             float scale, int diagonal) {
    if (threadIdx.x == 0) {
      q.prefetch_map(), k.prefetch_map(), v.prefetch_map();
      shared.queries.init(warpgroup_threads / warp_threads);
      shared.keys.init(L::Team::consumer_warps);
      shared.values.init(L::Team::consumer_warps);
    }
    __syncthreads();

    const typename L::Band band(k.size(2), diagonal);
    L::Team::split([&] { produce(shared, q, k, v, band); },
                   [&](int warpgroup) {
                     ForwardConsumer<Config>(shared, warpgroup, out, lse, band, scale).run();
                   });
  }

 private:
  static VIDRIAL_FN void produce(typename L::Shared& shared, const typename L::Queries& q,
                                 const typename L::Keys& k, const typename L::Values& v,
                                 typename L::Band band) {
    RingWriter queries(shared.queries);
    RingWriter keys(shared.keys);
    RingWriter values(shared.values);
    const unsigned heads = q.size(1), heads_per_key_head = heads / k.size(1);
    const unsigned query_tiles = ceil_div(q.size(2), L::query_tile);
    typename L::Schedule schedule(q.size(0) * heads, query_tiles, blockIdx.x, gridDim.x);

    while (const Job job = schedule.next()) {
      const int batch = job.problem / heads, head = job.problem % heads;
      const int key_head = head / heads_per_key_head, first_row = job.tile * L::query_tile;
      const int last_row = min(first_row + L::query_tile, q.size(2)) - 1;
      // Queries that see no key still take one tile, fully masked, and so get their zeros.
      const int key_tiles = max(1, ceil_div(band.key_end(last_row), L::key_tile));

      for (int tile = key_tiles - 1; tile >= 0; --tile) {
        keys.push(k, {batch, key_head, tile * L::key_tile, 0});
        // The queries follow the first keys, because their stage is the last to come free.
        if (tile == key_tiles - 1) {
          for (int row = first_row; row < first_row + L::query_tile; row += mma_rows) {
            queries.push(q, {batch, head, row, 0}, {batch, head, row, key_tiles});
          }
        }
        values.push(v, {batch, key_head, tile * L::key_tile, 0});
      }
    }
    unroll<Config::warpgroups>([&](int) { queries.push_note({}); });
  }
};

}  // namespace vidrial::attention
