// Attention forward on Hopper: a persistent grid, in which one warp of a block streams tiles in by
// TMA, and each consumer warpgroup computes softmax(Q K^T) V for 64 queries at a time.
#pragma once

#include <vidrial/attention/forward_layouts.cuh>
#include <vidrial/attention/statistics.cuh>

namespace vidrial::attention {

template <class Config>
class ForwardConsumer {
  using L = ForwardLayouts<Config>;
  using T = typename L::T;
  using P = typename L::P;
  using Softmax = OnlineSoftmax<P>;

 public:
  VIDRIAL_FN ForwardConsumer(typename L::Shared& shared, int warpgroup, typename L::Results results,
                             const typename L::Policies& policies, typename L::Sink sinks)
      : shared(shared),
        warpgroup(warpgroup),
        results(results),
        scoring(policies, shared.mask(), warpgroup),
        sinks(sinks),
        queries(shared.queries(), warpgroup),
        keys(shared.keys()),
        values(shared.values()),
        turns(warpgroup),
        softmax(policies.exponent_scale) {}

  // Each step multiplies out the scores of one key tile and adds the values of the tile before.
  // The steps run on from one piece of work into the next, so the tensor cores never drain.
  VIDRIAL_FN void run() {
    Work work = next_work();
    start_scores();
    finish_scores<0>(work);
    softmax.start(scores);
    keep_weights(work);
    fill(output, 0.f);

    while (true) {
      while (!step.last()) {
        advance(work, [&] { softmax.extend(scores); });
        softmax.rescale(output);
      }
      const Work next = next_work();
      if (!next) break;

      const Softmax finished = softmax;
      advance(next, [&] { softmax.start(scores); });
      write(work, finished);
      fill(output, 0.f);
      work = next;
    }

    start_values();
    finish_values();
    write(work, softmax);
    L::Writer::wait();
  }

 private:
  template <class F>
  VIDRIAL_FN void advance(const Work& work, F&& weigh_scores) {
    turns.wait();
    if constexpr (Config::overlap) {
      start_scores();
      start_values();
      turns.pass();
      finish_scores<1>(work);
      weigh_scores();
      finish_values();
    } else {
      // The weights are dead before the scores exist, which leaves registers for larger tiles.
      start_values();
      finish_values();
      start_scores();
      turns.pass();
      finish_scores<0>(work);
      weigh_scores();
    }
    keep_weights(work);
  }

  VIDRIAL_FN auto query_tile() const {
    return queries.tile().template first_cols<Config::head_size>();
  }

  VIDRIAL_FN Work next_work() {
    queries.wait();
    const Work work = queries.note().read();
    scoring.dropout.begin(work);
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
  VIDRIAL_FN void finish_scores(const Work& work) {
    step = keys.note().read();
    scoring.mask.prefetch(work, step);
    gemm_wait<Later>(scores);
    keys.pop_unfenced();
    if (!Config::queries_in_registers && step.last()) queries.pop_unfenced();
    scoring.apply(scores, work, step);
  }

  VIDRIAL_FN void keep_weights(const Work& work) {
    scoring.dropout.for_each(work, step,
                             [&](Element e, bool stays) { scores[e] = stays ? scores[e] : 0; });
    weights = convert<T>(scores);
  }

  VIDRIAL_FN void start_values() {
    values.wait();
    gemm_add(output, weights, values.tile().template first_cols<Config::value_size>().transposed());
  }

  VIDRIAL_FN void finish_values() {
    gemm_wait(output);
    values.pop_unfenced();
  }

  VIDRIAL_FN void write(const Work& work, const Softmax& finished) {
    const auto [batch, head, row] = work;
    auto totals = finished.totals();
    sinks.join(totals, head, finished.exponent_scale());
    if (results.lse) store_rows<P>(results.lse.column(batch, head).from(row), totals.log_sum_exp);
    if (const auto& statistics = results.statistics) {
      store_rows<P>(statistics.column(batch, head, int(shifts)).from(row), totals.shift);
      store_rows<P>(statistics.column(batch, head, int(offsets)).from(row), totals.offset);
    }
    for_each_row<P>([&](Element e) { totals.reciprocal[e] *= scoring.dropout.rescale(); });
    scale_rows(output, totals.reciprocal);
    L::Writer::wait();
    L::Writer::write(results.out, batch, head, row, output, shared.outputs(), warpgroup);
    __syncwarp();  // or the compiler takes the main loop for divergent, and slows it
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Results results;
  typename L::Policies::Scoring scoring;
  const typename L::Sink sinks;
  RingReader<typename L::QueryRing, Config::warpgroups> queries;
  RingReader<typename L::KeyRing> keys;
  RingReader<typename L::ValueRing> values;
  const Turns<Config::take_turns ? Config::warpgroups : 1> turns;

  Step step;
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

  // The parameters from `kinds` on are those of Variants.
  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Writer::Tensor& out, const Global<float, 3>& lse,
                             const Global<float, 4>& statistics, const SinkLogits& sinks,
                             const BlockKinds& kinds, const typename L::Mask::Tensor& mask,
                             const Seeds& seeds, int lower, int upper, float cap_scale,
                             float bias_scale, float exponent_scale, int threshold, float rescale) {
    if (threadIdx.x == 0) {
      q.prefetch_map(), k.prefetch_map(), v.prefetch_map();
      shared.queries().init(warpgroup_threads / warp_threads);
      shared.keys().init(L::Team::consumer_warps);
      shared.values().init(L::Team::consumer_warps);
      shared.mask().init(L::Team::consumer_warps);
    }
    __syncthreads();

    const typename L::Policies policies{{k.size(2), lower, upper},
                                        kinds,
                                        mask,
                                        seeds,
                                        cap_scale,
                                        bias_scale,
                                        exponent_scale,
                                        threshold,
                                        rescale};
    L::Team::split([&] { produce(shared, q, k, v, policies); },
                   [&](int warpgroup) {
                     ForwardConsumer<Config>(shared, warpgroup, {out, lse, statistics}, policies,
                                             {sinks})
                         .run();
                   });
  }

 private:
  static VIDRIAL_FN void produce(typename L::Shared& shared, const typename L::Queries& q,
                                 const typename L::Keys& k, const typename L::Values& v,
                                 const typename L::Policies& policies) {
    RingWriter queries(shared.queries());
    RingWriter keys(shared.keys());
    RingWriter values(shared.values());
    typename L::Mask::Loader mask(shared.mask(), policies.mask);
    const unsigned heads = q.size(1), heads_per_key_head = heads / k.size(1);
    const unsigned query_tiles = ceil_div(q.size(2), L::query_tile);
    typename L::Schedule schedule(q.size(0) * heads, query_tiles, blockIdx.x, gridDim.x);

    while (const Job job = schedule.next()) {
      const int batch = job.problem / heads, head = job.problem % heads;
      const int key_head = head / heads_per_key_head;
      const Work block{batch, head, job.tile * L::query_tile};
      auto walk = policies.walk(block, q.size(2));

      for (bool first = true, last = false; !last; first = false) {
        const Step step = walk.next().of_head(head, true);
        keys.push(k, {batch, key_head, step.col(), 0}, step);
        // The queries follow the first keys, because their stage is the last to come free.
        for (int row = block.row; first && row < block.row + L::query_tile; row += mma_rows) {
          queries.push(q, {batch, head, row, 0}, {batch, head, row});
        }
        mask.push(block, step);
        values.push(v, {batch, key_head, step.col(), 0});
        last = step.last();
      }
    }
    unroll<Config::warpgroups>([&](int) { queries.push_note({}); });
  }
};

}  // namespace vidrial::attention
