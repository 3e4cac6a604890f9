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
  using Assignment = typename L::Policies::Assignment;
  using Softmax = OnlineSoftmax<P>;

 public:
  VIDRIAL_FN ForwardConsumer(typename L::Shared& shared, int warpgroup, typename L::Results results,
                             const typename L::Policies& policies, typename L::Sink sinks,
                             const typename L::Source& source)
      : shared(shared),
        warpgroup(warpgroup),
        results(results),
        scoring(policies, shared.mask(), warpgroup),
        sinks(sinks),
        source(source),
        queries(shared.queries(), warpgroup),
        keys(shared.keys()),
        values(shared.values()),
        turns(warpgroup),
        softmax(policies.exponent_scale) {}

  // Each step multiplies out the scores of one key tile and adds the values of the tile before.
  // The steps run on from one piece of work into the next, so the tensor cores never drain.
  VIDRIAL_FN void run() {
    Assignment work = next_work();
    if (Config::ragged && !work) return;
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
      const Assignment next = next_work();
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

  VIDRIAL_FN Assignment next_work() {
    queries.wait();
    const Assignment work = queries.note().read();
    scoring.begin(work);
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

  VIDRIAL_FN void write(const Assignment& work, const Softmax& finished) {
    const int batch = work.batch, head = work.head;
    const auto rows = scoring.variants.sequences.rows(work);
    const auto own = [&](auto column) { return rows_of(column, rows).from(work.row); };
    const auto band = scoring.variants.band(work);
    auto sums = finished.sums();
    if (source.template lacks_any<2>(batch, {band.begin(0), band.cols})) {
      sums.total = PerRow<float, P>(not_a_number);
    }
    auto totals = finished.totals(sums);
    sinks.template join<P>(totals, finished.exponent_scale(), [&](int) { return head; });
    if (results.lse) store_rows<P>(own(results.lse.column(batch, head)), totals.log_sum_exp);
    if (const auto& statistics = results.statistics) {
      store_rows<P>(own(statistics.column(batch, head, int(shifts))), totals.shift);
      store_rows<P>(own(statistics.column(batch, head, int(offsets))), totals.offset);
    }
    for_each_row<P>([&](Element e) { totals.reciprocal[e] *= scoring.dropout.rescale(); });
    scale_rows(output, totals.reciprocal);
    L::Writer::wait();
    L::Writer::write(rows_of(results.out, rows), {batch, head, work.row, 0}, output,
                     shared.outputs(), warpgroup);
    __syncwarp();  // or the compiler takes the main loop for divergent, and slows it
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Results results;
  typename L::Policies::Scoring scoring;
  const typename L::Sink sinks;
  const typename L::Source& source;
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

  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Writer::Tensor& out, const Global<float, 3>& lse,
                             const Global<float, 4>& statistics, const SinkLogits& sinks,
                             const typename L::Policies& policies,
                             const typename L::Source& source) {
    if (threadIdx.x == 0) {
      q.prefetch_map(), k.prefetch_map(), v.prefetch_map();
      shared.queries().init(warpgroup_threads / warp_threads);
      shared.keys().init(L::Team::consumer_warps);
      shared.values().init(L::Team::consumer_warps);
      shared.mask().init(L::Team::consumer_warps);
      shared.jobs().init(1);
    }
    __syncthreads();

    const typename L::Results results{out, lse, statistics};
    L::Team::split(
        [&] { produce(shared, q, k, v, policies, source); },
        [&](int warpgroup) {
          ForwardConsumer<Config>(shared, warpgroup, results, policies, {sinks}, source).run();
        },
        [&](int spare) {
          if constexpr (Config::ragged)
            assist(spare, shared, results, q.size(1), policies.sequences);
        });
  }

 private:
  static VIDRIAL_FN void produce(typename L::Shared& shared, const typename L::Queries& q,
                                 const typename L::Keys& k, const typename L::Values& v,
                                 const typename L::Policies& policies,
                                 const typename L::Source& source) {
    RingWriter queries(shared.queries());
    RingWriter keys(shared.keys());
    RingWriter values(shared.values());
    typename L::Mask::Loader mask(shared.mask(), policies.mask);
    const unsigned heads_per_key_head = unsigned(q.size(1)) / k.size(1);
    typename L::Policies::Schedule schedule(shared.jobs(), policies.sequences, q.size(1));

    while (const auto block = schedule.next()) {
      const int batch = block.batch, head = block.head, key_head = head / heads_per_key_head;
      const auto cols = policies.sequences.cols(block);
      auto walk = policies.walk(block);

      for (bool first = true, last = false; !last; first = false) {
        const Step step = walk.next().of_head(head, true);
        const auto tile = source.template locate<typename L::Keys>(batch, cols, step.col());
        last = step.last();
        if (last) schedule.ask_for_next();
        source.push(keys, k, tile, key_head, step);
        // The queries follow the first keys, because their stage is the last to come free.
        for (auto own = block; first && own.row < block.row + L::query_tile; own.row += mma_rows) {
          queries.push(rows_of(q, policies.sequences.rows(block)), {batch, head, own.row, 0}, own);
        }
        mask.push(block, step);
        source.push(values, v, tile, key_head);
      }
    }
    unroll<Config::warpgroups>([&](int) { queries.push_note({}); });
  }

  // The spare warps find the jobs, and write the rows that are in no sequence.
  static VIDRIAL_FN void assist(int spare, typename L::Shared& shared, typename L::Results to,
                                int heads, const typename L::Policies::Sequences& sequences) {
    if (spare == 0) return L::Policies::Schedule::hand_out(shared.jobs(), sequences, heads);
    const Worker worker = Worker::in_grid(spare - 1, spare_warps - 1);
    sequences.for_each_dead(worker, heads, [&](int batch, int head, Range rows) {
      // A column view repeats for ever, so only its first is set.
      const auto set = [&](auto column, float value) {
        fill(rows_of(rows_of(column, rows).transposed(), Range{0, 1}), value);
      };
      fill(rows_of(L::Writer::global(to.out).matrix(batch, head), rows), 0.f);
      if (to.lse) set(to.lse.column(batch, head), -infinity);
      if (to.statistics) {
        set(to.statistics.column(batch, head, int(shifts)), 0);
        set(to.statistics.column(batch, head, int(offsets)), -infinity);
      }
    });
  }
};

}  // namespace vidrial::attention
