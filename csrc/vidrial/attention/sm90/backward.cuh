// The warp-specialised backward: its producer and its spare warps, which its main loops share.
#pragma once

#include <vidrial/attention/sm90/fused_backward.cuh>
#include <vidrial/attention/sm90/two_pass_backward.cuh>
#include <vidrial/attention/split_d/backward.cuh>

namespace vidrial::attention {

template <class Config>
struct WarpSpecializedBackward {
  using L = BackwardLayouts<Config>;
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;

  template <class MakeRows>
  static VIDRIAL_FN void run(typename L::Shared& shared, MakeRows&& rows,
                             const typename L::Inputs& inputs, const typename L::Results& results,
                             int heads, const typename L::Policies& policies) {
    L::Roles::split(
        [&] {
          if constexpr (Config::depth) produce_chunks(shared, inputs, heads, policies);
          else produce(shared, inputs, heads, policies);
        },
        [&](int warpgroup) VIDRIAL_INLINED {
          if constexpr (Config::depth) SplitDBackward<Config>::consume(rows(warpgroup));
          else Consumer(rows(warpgroup)).run();
        },
        [&](int spare) { assist(spare, shared, inputs, results, heads, policies); });
  }

 private:
  using Assignment = typename L::Policies::Assignment;
  using Consumer = conditional_t<L::fused, FusedConsumer<Config>, TwoPassConsumer<Config>>;

  // Calls f(job, step, whether it is the job's first) for all the steps of this block. A warp that
  // Lags behind the producer must not hold up the next job.
  template <bool Lags = false, class F>
  static VIDRIAL_FN void for_each_step(typename L::Shared& shared, const typename L::Inputs& in,
                                       unsigned heads, const typename L::Policies& policies,
                                       F&& f) {
    const int span = in.span_of(heads), inner_span = L::Policies::heads_innermost ? span : 1;
    typename L::Policies::Scheduler scheduler(shared.jobs(), policies.sequences, heads);
    while (const Assignment job = scheduler.next()) {
      if (Lags) scheduler.request_next();
      bool first = true;
      for (int outer = 0; outer < span; outer += inner_span) {
        Assignment block = job;
        block.head = job.head * span + outer;
        auto iterator = policies.tile_iterator(block);
        for (bool last = false; !last;) {
          const Step tile = iterator.next();
#pragma unroll 1
          for (int inner = 0; inner < inner_span; ++inner, first = false) {
            const Step step = tile.of_head(block.head + inner, outer + inner == span - 1);
            if (!Lags && step.last()) scheduler.request_next();
            f(job, step, first);
          }
          last = tile.last();
        }
      }
    }
  }

  // A queries' pass waits for its first loads, to find the deltas. Larger tiles than these would
  // push the keys out of the L2 cache.
  static VIDRIAL_FN void prefetch_resident(const Assignment& job, const typename L::Inputs& in,
                                           const typename L::Statistics::Loader& statistics,
                                           const typename L::Policies& policies) {
    if constexpr (!L::rows_are_keys && Scored::size + Valued::size <= 256) {
      const auto rows = policies.sequences.rows(job);
#pragma unroll 1
      for (Work own = job; own.row < job.row + L::row_tile; own.row += mma_rows) {
        if (arch::elect_one()) {
          rows_of(in.resident_scored, rows).prefetch({own.batch, own.head, own.row, 0});
          rows_of(in.resident_valued, rows).prefetch({own.batch, own.head, own.row, 0});
        }
        statistics.prefetch(own, rows);
      }
    }
  }

  static VIDRIAL_FN void produce(typename L::Shared& shared, const typename L::Inputs& in,
                                 unsigned heads, const typename L::Policies& policies) {
    PipelineProducer resident(shared.resident());
    PipelineProducer scored(shared.scored());
    PipelineProducer valued(shared.valued());
    typename L::Mask::Loader mask(shared.mask(), policies.mask);
    typename L::Statistics::Loader statistics(shared.statistics(), in.statistics);
    const unsigned heads_per_key_head = heads / in.key_heads();
    int key_head = 0;

    const auto push_resident = [&](const Assignment& work) {
      const int corner[] = {work.batch, L::rows_are_keys ? key_head : work.head, work.row, 0};
      const auto rows = policies.sequences.rows(work);
      resident.push(sizeof(typename L::ResidentTiles), work, [&](auto& tiles, arch::Barrier& done) {
        rows_of(in.resident_scored, rows).load(tiles.scored(), corner, done, Reuse::never);
        if constexpr (L::sums_scored)
          rows_of(in.resident_valued, rows).load(tiles.valued(), corner, done, Reuse::never);
      });
    };

    for_each_step(shared, in, heads, policies, [&](const Assignment& job, Step step, bool first) {
      if (first) key_head = job.head / heads_per_key_head;
      if (first) prefetch_resident(job, in, statistics, policies);
      const int corner[] = {job.batch, L::rows_are_keys ? step.head : key_head, step.col(), 0};
      const auto cols = policies.sequences.cols(job);
      scored.push(rows_of(in.scored, cols), corner, step);
      if constexpr (!L::statistics_apart) statistics.push(job, step, cols);
      mask.push(job, step);
      valued.push(rows_of(in.valued, cols), corner);
      // The resident tiles follow, because their stage is the last to come free.
      for (Assignment own = job; first && own.row < job.row + L::row_tile; own.row += mma_rows)
        push_resident(own);
    });
    unroll<Config::warpgroups>([&](int) { resident.push_metadata({}); });
    if constexpr (L::fused && Config::ragged) arch::wait_for_copies();
  }

  static VIDRIAL_FN void produce_chunks(typename L::Shared& shared, const typename L::Inputs& in,
                                        unsigned heads, const typename L::Policies& policies) {
    typename SplitDBackward<Config>::Loader chunks(shared, in, policies);
    typename L::Mask::Loader mask(shared.mask(), policies.mask);
    typename L::Statistics::Loader statistics(shared.statistics(), in.statistics);
    int key_head = 0;
    for_each_step(shared, in, heads, policies, [&](const Assignment& job, Step step, bool first) {
      if (first) key_head = job.head / (heads / in.key_heads());
      chunks.push_step(job, key_head, step, first, [&] {
        if constexpr (!L::statistics_apart)
          statistics.push(job, step, policies.sequences.cols(job));
        mask.push(job, step);
      });
    });
    chunks.finish();
  }

  // The rows that are in no sequence.
  static VIDRIAL_FN void clear_dead_rows(Worker worker, const typename L::Inputs& in,
                                         typename L::Results results, unsigned heads,
                                         const typename L::Policies& policies) {
    policies.sequences.for_each_dead(worker, heads, [&](int batch, int head, Range rows, float x) {
      const auto set = [&](const auto& all) { fill(rows_of(all.matrix(batch, head), rows), x); };
      if constexpr (L::sums_scored) set(Scored::Writer::global(results.scored));
      if constexpr (L::sums_valued) set(Valued::Writer::global(results.valued));
      if constexpr (!L::rows_are_keys) {
        fill(rows_of(in.statistics.all.matrix(batch, head).transposed(), rows).transposed(), x);
      }
    });
    if constexpr (L::fused) {
      const auto& d_q = results.queries.gradient;
      const auto set = [&](int batch, int head, Range rows, float x) {
        fill(rows_of(d_q.matrix(batch, head), rows), x);
      };
      if (policies.sequences.offsets_fall())
        policies.sequences.transposed().for_each_dead(worker, d_q.size(1), set);
    }
  }

  // The spare warps clear dead rows, find the jobs, and copy the statistics.
  static VIDRIAL_FN void assist(int spare, typename L::Shared& shared, const typename L::Inputs& in,
                                typename L::Results results, unsigned heads,
                                const typename L::Policies& policies) {
    constexpr int clearers = spare_warps - 1 - L::statistics_apart;
    if (spare < clearers) {
      if constexpr (Config::ragged)
        clear_dead_rows(Worker::in_grid(spare, clearers), in, results, heads, policies);
      if constexpr (L::fused) {
        typename L::Exchange::Writer writer(shared.exchange(), results.queries, spare);
        for_each_step<true>(
            shared, in, heads, policies,
            [&](const Assignment& job, Step step, bool) { writer.take(policies, job, step); });
      }
    } else if (spare == clearers) {
      using Scheduler = typename L::Policies::Scheduler;
      if constexpr (L::fused)
        Scheduler::schedule_in_order(shared.jobs(), policies.sequences, heads,
                                     results.queries.interleaved);
      else Scheduler::schedule_jobs(shared.jobs(), policies.sequences, heads);
    } else if constexpr (L::statistics_apart) {
      typename L::Statistics::Loader statistics(shared.statistics(), in.statistics);
      for_each_step(shared, in, heads, policies, [&](const Assignment& job, Step step, bool) {
        statistics.push(job, step, job.cols);
      });
      arch::wait_for_copies();
    }
  }
};

}  // namespace vidrial::attention
