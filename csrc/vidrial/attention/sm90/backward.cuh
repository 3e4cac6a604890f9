// The backward's warp-specialised main loop, which has the shape of the forward's.
#pragma once

#include <vidrial/attention/backward_rows.cuh>

namespace vidrial::attention {

template <class Config>
class BackwardConsumer : BackwardRows<Config> {
  using L = BackwardLayouts<Config>;
  using Rows = BackwardRows<Config>;
  using Rows::clear_sums, Rows::next_work, Rows::write;
  using Rows::gradients, Rows::score_gradients, Rows::scored_sum, Rows::scores, Rows::statistics,
      Rows::valued_sum, Rows::weights;
  using typename Rows::Scored, typename Rows::T, typename Rows::Valued;

 public:
  VIDRIAL_FN explicit BackwardConsumer(const Rows& rows)
      : Rows(rows),
        scored(rows.shared.scored()),
        valued(rows.shared.valued()),
        ping_pong(rows.warpgroup) {}

  VIDRIAL_FN void run() {
    while (const Work work = next_work()) {
      run_from(work);
      if (Config::overlap_tiles) break;
    }
    Scored::Writer::wait(), Valued::Writer::wait();
  }

 private:
  // As in the forward, a step works out the weights of one tile and sums over the tile before. The
  // steps run on into the next piece of work, or else that loads while this one is written.
  VIDRIAL_FN void run_from(Work work) {
    start_scores();
    start_weight_gradients();
    differentiate(work);
    clear_sums();

    while (true) {
      const bool finished = step.last();
      if (finished && !Config::overlap_tiles) break;
      const Work next = finished ? next_work() : work;
      if (!next) break;

      advance(next);
      if (finished) {
        write(work);
        clear_sums();
      }
      work = next;
    }

    start_sums();
    finish_sums<0>();
    write(work);
  }

  // In this order the tensor cores always have a product waiting, and the operands of the sums are
  // dead before the weights' gradients take their registers.
  VIDRIAL_FN void advance(const Work& work) {
    ping_pong.wait();
    start_sums();
    start_scores();
    finish_sums<1>();
    start_weight_gradients();
    ping_pong.arrive();
    differentiate(work);
  }

  VIDRIAL_FN void start_scores() {
    // Once this product runs, it leaves little of the shared memory's bandwidth for these loads.
    scored.wait(), statistics.wait();
    step = scored.metadata().read();
    shifted = statistics.any_shift();
    gemm(scores, this->scored_operand(), Scored::unpadded(scored.tile()));
  }

  VIDRIAL_FN void start_weight_gradients() {
    valued.wait();
    if constexpr (L::sums_scored)
      gemm(gradients, this->valued_operand(), Valued::unpadded(valued.tile()));
  }

  VIDRIAL_FN void differentiate(const Work& work) {
    this->scoring.mask.prefetch(work, step);
    gemm_wait<L::sums_scored>(scores);
    if constexpr (!L::sums_scored) scored.pop_unfenced();
    const auto capped = this->adjust_scores(work, step, shifted);
    this->weigh();

    if constexpr (L::sums_scored) gemm_wait(gradients);
    if constexpr (!L::sums_valued) valued.pop_unfenced();
    Rows::differentiate(work, step, capped);

    // A sum also keeps its streamed tile, until the next step.
    if constexpr (L::sums_scored) score_gradients = convert<T>(gradients), scored.advance();
    if constexpr (L::sums_valued) weights = convert<T>(scores), valued.advance();
    statistics.advance();
    // A branch any earlier would keep the compiler from running the rest under the exponentials.
    if (!Config::resident_in_registers && step.last()) this->resident.pop_unfenced();
  }

  VIDRIAL_FN void start_sums() {
    if constexpr (L::sums_valued) {
      gemm_add(valued_sum, weights, Valued::unpadded(valued.previous_tile()).transposed());
    }
    if constexpr (L::sums_scored) {
      gemm_add(scored_sum, score_gradients, Scored::unpadded(scored.previous_tile()).transposed());
    }
  }

  template <int Later>
  VIDRIAL_FN void finish_sums() {
    if constexpr (L::sums_valued) gemm_wait<Later>(valued_sum), valued.release_previous();
    if constexpr (L::sums_scored) gemm_wait<Later>(scored_sum), scored.release_previous();
    statistics.release_previous();  // all that was loaded from it has gone into the sums
  }

  PipelineConsumer<typename Scored::Stream> scored;
  PipelineConsumer<typename Valued::Stream> valued;
  const PingPong<Arch::has_wgmma ? Config::warpgroups : 1> ping_pong;
  Step step;
  bool shifted;
};

template <class Config>
struct WarpSpecializedBackward {
  using L = BackwardLayouts<Config>;
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;

  template <class MakeRows>
  static VIDRIAL_FN void run(typename L::Shared& shared, MakeRows&& rows,
                             const typename L::Inputs& inputs, const typename L::Results& results,
                             int heads, const typename L::Policies& policies) {
    L::Roles::split([&] { produce(shared, inputs, heads, policies); },
                    [&](int warpgroup) { BackwardConsumer<Config>(rows(warpgroup)).run(); },
                    [&](int spare) { assist(spare, shared, inputs, results, heads, policies); });
  }

 private:
  using Assignment = typename L::Policies::Assignment;

  // Calls f(job, step, whether it is the job's first) for all the steps of this block.
  template <class F>
  static VIDRIAL_FN void for_each_step(typename L::Shared& shared, const typename L::Inputs& in,
                                       unsigned heads, const typename L::Policies& policies,
                                       F&& f) {
    const int span = in.span_of(heads);
    typename L::Policies::Scheduler scheduler(shared.jobs(), policies.sequences, heads);
    while (const Assignment job = scheduler.next()) {
      bool first = true;
      for (int member = 0; member < span; ++member) {
        Assignment block = job;
        block.head = job.head * span + member;
        auto iterator = policies.tile_iterator(block);
        for (bool last = false; !last; first = false) {
          const Step step = iterator.next();
          if (member == span - 1 && step.last()) scheduler.request_next();
          f(job, step.of_head(block.head, member == span - 1), first);
          last = step.last();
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
    const unsigned heads_per_key_head =
        heads / (L::rows_are_keys ? in.resident_scored.size(1) : in.scored.size(1));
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
  }

  // The spare warps clear dead rows, find the jobs, and copy the statistics.
  static VIDRIAL_FN void assist(int spare, typename L::Shared& shared, const typename L::Inputs& in,
                                typename L::Results results, unsigned heads,
                                const typename L::Policies& policies) {
    constexpr int clearers = spare_warps - 1 - L::statistics_apart;
    if (spare < clearers) {
      if constexpr (Config::ragged)
        clear_dead_rows(Worker::in_grid(spare, clearers), in, results, heads, policies);
    } else if (spare == clearers) {
      L::Policies::Scheduler::schedule_jobs(shared.jobs(), policies.sequences, heads);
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
