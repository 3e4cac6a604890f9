// The forward's warp-specialised main loop: one warp of a block streams tiles in, and each other
// warpgroup has one group of queries. Without WGMMA it serves only ragged sequences and Split-D.
#pragma once

#include <vidrial/attention/fp8/forward.cuh>
#include <vidrial/attention/split_d/forward.cuh>

namespace vidrial::attention {

template <class Config>
class ForwardConsumer : ForwardRows<Config> {
  using L = ForwardLayouts<Config>;
  using Rows = ForwardRows<Config>;
  using Rows::keep_weights, Rows::next_work, Rows::write;
  using Rows::output, Rows::scores, Rows::softmax, Rows::weights;
  using typename Rows::Assignment, typename Rows::Softmax;

 public:
  VIDRIAL_FN explicit ForwardConsumer(const Rows& rows)
      : Rows(rows),
        keys(rows.shared.keys()),
        values(rows.shared.values()),
        ping_pong(rows.warpgroup) {}

  // Each step multiplies out the scores of one key tile and adds the values of the tile before.
  // The steps run on from one piece of work into the next, so the tensor cores never drain.
  VIDRIAL_FN void run() {
    Assignment work = next_work();
    if (Config::ragged && !work) return;
    start_scores();
    finish_scores<0>(work);
    softmax.start(scores);
    keep_weights(work, step);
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
    ping_pong.wait();
    if constexpr (Config::overlap) {
      start_scores();
      start_values();
      ping_pong.arrive();
      finish_scores<1>(work);
      weigh_scores();
      finish_values();
    } else {
      // The weights are dead before the scores exist, which leaves registers for larger tiles.
      start_values();
      finish_values();
      start_scores();
      ping_pong.arrive();
      finish_scores<0>(work);
      weigh_scores();
    }
    keep_weights(work, step);
  }

  VIDRIAL_FN void start_scores() {
    keys.wait();
    gemm(scores, this->query_operand(), keys.tile().template first_cols<Config::head_size>());
  }

  template <int Later>
  VIDRIAL_FN void finish_scores(const Work& work) {
    step = keys.metadata().read();
    this->scoring.mask.prefetch(work, step);
    gemm_wait<Later>(scores);
    keys.pop_unfenced();
    if (!Config::queries_in_registers && step.last()) this->queries.pop_unfenced();
    this->find_scores(work, step);
  }

  VIDRIAL_FN void start_values() {
    values.wait();
    gemm_add(output, weights, values.tile().template first_cols<Config::value_size>().transposed());
  }

  VIDRIAL_FN void finish_values() {
    gemm_wait(output);
    values.pop_unfenced();
  }

  PipelineConsumer<typename L::KeyPipeline> keys;
  PipelineConsumer<typename L::ValuePipeline> values;
  const PingPong<Config::ping_pong ? Config::warpgroups : 1> ping_pong;
  Step step;
};

template <class Config>
struct WarpSpecializedForward {
  using L = ForwardLayouts<Config>;

  template <class MakeRows>
  static VIDRIAL_FN void run(typename L::Shared& shared, MakeRows&& rows,
                             const typename L::Queries& q, const typename L::Keys& k,
                             const typename L::Values& v, const typename L::Results& results,
                             const typename L::Policies& policies,
                             const typename L::Source& source) {
    L::Roles::split([&] { produce(shared, q, k, v, policies, source); },
                    [&](int warpgroup) VIDRIAL_INLINED {
                      if constexpr (Config::depth) SplitDForward<Config>::consume(rows(warpgroup));
                      else if constexpr (L::quantized) Fp8Forward<Config>::consume(rows(warpgroup));
                      else ForwardConsumer<Config>(rows(warpgroup)).run();
                    },
                    [&](int spare) {
                      if (spare == 0)
                        L::Policies::Scheduler::schedule_jobs(shared.jobs(), policies.sequences,
                                                              q.size(1));
                      else assist(spare - 1, shared, results, q.size(1), policies);
                    });
  }

 private:
  static VIDRIAL_FN void produce(typename L::Shared& shared, const typename L::Queries& q,
                                 const typename L::Keys& k, const typename L::Values& v,
                                 const typename L::Policies& policies,
                                 const typename L::Source& source) {
    PipelineProducer queries(shared.queries());
    PipelineProducer keys(shared.loaded_keys());
    auto values = [&] {
      if constexpr (Config::depth) return Absent{};
      else return PipelineProducer(shared.loaded_values());
    }();
    typename L::Mask::Loader mask(shared.mask(), policies.mask);
    const unsigned heads_per_key_head = unsigned(q.size(1)) / k.size(1);
    typename L::Policies::Scheduler scheduler(shared.jobs(), policies.sequences, q.size(1));

    while (const auto block = scheduler.next()) {
      const int batch = block.batch, head = block.head, key_head = head / heads_per_key_head;
      const auto cols = policies.sequences.cols(block);
      auto iterator = policies.tile_iterator(block);

      const auto push_queries = [&](bool wanted, int col, Reuse reuse) {
        for (auto own = block; wanted && own.row < block.row + L::query_tile; own.row += mma_rows)
          queries.push(rows_of(q, policies.sequences.rows(block)), {batch, head, own.row, col}, own,
                       reuse);
      };

      for (bool first = true, last = false; !last; first = false) {
        const Step step = iterator.next().of_head(head, true);
        const auto tile = source.template locate<typename L::Keys>(batch, cols, step.col());
        last = step.last();
        if (last) scheduler.request_next();
        if constexpr (Config::depth) {
          SplitDForward<Config>::push_step(keys, k, v, tile, key_head, step, first, push_queries,
                                           [&] { mask.push(block, step); });
        } else {
          source.push(keys, k, tile, key_head, step);
          // The queries follow the first keys, because their stage is the last to come free.
          push_queries(first, 0, Reuse::never);
          mask.push(block, step);
          source.push(values, v, tile, key_head);
        }
      }
    }
    unroll<Config::warpgroups>([&](int) { queries.push_metadata({}); });
    if constexpr (L::fp8_cache) keys.push_metadata({});
  }

  static VIDRIAL_FN void assist(int warp, typename L::Shared& shared,
                                const typename L::Results& results, int heads,
                                const typename L::Policies& policies) {
    if constexpr (Config::ragged) clear_dead_rows(warp, results, heads, policies.sequences);
    if constexpr (L::fp8_cache) {
      widen_tiles<L::widening_warps>(warp, shared.loaded_keys(), shared.keys(),
                                     shared.loaded_values(), shared.values());
    }
  }

  // The rows that are in no sequence.
  static VIDRIAL_FN void clear_dead_rows(int warp, typename L::Results to, int heads,
                                         const typename L::Policies::Sequences& sequences) {
    const Worker worker = Worker::in_grid(warp, spare_warps - 1);
    sequences.for_each_dead(worker, heads, [&](int batch, int head, Range rows, float filler) {
      // A column view repeats for ever, so only its first is set.
      const auto set = [&](auto column, float value) {
        fill(rows_of(rows_of(column, rows).transposed(), Range{0, 1}), value);
      };
      fill(rows_of(L::Writer::global(to.out).matrix(batch, head), rows), filler);
      if (to.lse) set(to.lse.column(batch, head), filler - infinity);
      if (to.statistics) {
        set(to.statistics.column(batch, head, int(shifts)), 0);
        set(to.statistics.column(batch, head, int(offsets)), -infinity);
        if constexpr (is_half<typename L::T>)
          fill(rows_of(to.remainder.matrix(batch, head), rows), 0);
      }
    });
  }
};

}  // namespace vidrial::attention
