// A backward pass for Split-D. One pipeline has the chunks of both streamed tensors: whole heads
// for the scores and their gradients, and then the block's slice again for the sums.
#pragma once

#include <vidrial/attention/backward_rows.cuh>

namespace vidrial::attention {

template <class Config>
struct SplitDBackward {
  using L = BackwardLayouts<Config>;
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;
  // Or else each step loads these rows again.
  static constexpr bool resident_scored = Config::resident_stages >= Scored::chunks;
  static constexpr bool resident_valued = Config::value_stages >= Valued::chunks;

  class Loader {
   public:
    VIDRIAL_FN Loader(typename L::Shared& shared, const typename L::Inputs& in,
                      const typename L::Policies& policies)
        : in(in),
          sequences(policies.sequences),
          scored_rows(shared.resident()),
          valued_rows(shared.valued()),
          chunks(shared.scored()) {}

    // push_others() loads the mask and the statistics.
    template <class F>
    VIDRIAL_FN void push_step(const typename L::Policies::Assignment& job, int key_head, Step step,
                              bool first, F&& push_others) {
      const int row_head = L::rows_are_keys ? key_head : job.head;
      const int col_head = L::rows_are_keys ? step.head : key_head;
      const auto push_rows = [&](auto& pipeline, const auto& tensor, int col) {
        for (auto own = job; own.row < job.row + L::row_tile; own.row += mma_rows)
          pipeline.push(rows_of(tensor, sequences.rows(job)), {job.batch, row_head, own.row, col},
                        own);
      };
      const auto push = [&](const auto& tensor, int col) {
        push_parts<Config::parts>(chunks, tensor, sequences.cols(job),
                                  {job.batch, col_head, step.col(), col}, step);
      };
      for_each_chunk<Scored>([&](int col) {
        push(in.scored, col);
        if (first || !resident_scored) push_rows(scored_rows, in.resident_scored, col);
      });
      push_others();
      if constexpr (L::sums_scored) {
        for_each_chunk<Valued>([&](int col) {
          push(in.valued, col);
          if (first || !resident_valued) push_rows(valued_rows, in.resident_valued, col);
        });
      }
      if constexpr (L::sums_valued)
        for_each_chunk<Valued, true>([&](int col) { push(in.valued, col); });
      if constexpr (L::sums_scored)
        for_each_chunk<Scored, true>([&](int col) { push(in.scored, col); });
    }

    VIDRIAL_FN void finish() {
      unroll<Config::warpgroups>([&](int) { scored_rows.push_metadata({}); });
    }

   private:
    const typename L::Inputs& in;
    const typename L::Policies::Sequences& sequences;
    PipelineProducer<typename L::ResidentPipeline> scored_rows;
    PipelineProducer<typename L::ValuedPipeline> valued_rows;
    PipelineProducer<typename Scored::Stream> chunks;
  };

  static VIDRIAL_FN void consume(BackwardRows<Config> rows) {
    PipelineConsumer<typename Scored::Stream> chunks(rows.shared.scored());
    PipelineConsumer<typename L::ValuedPipeline, Config::warpgroups> valued_rows(
        rows.shared.valued(), rows.warpgroup);
    while (const Work work = rows.next_work()) {
      rows.clear_sums();
      for (bool last = false; !last;) {
        chunks.wait();
        const Step step = chunks.metadata().read();
        last = step.last();
        rows.scoring.mask.prefetch(work, step);
        multiply_chunks<Config, Scored>(rows.scores, rows.resident, chunks,
                                        resident_scored && !last);
        if constexpr (L::sums_scored)
          multiply_chunks<Config, Valued>(rows.gradients, valued_rows, chunks,
                                          resident_valued && !last);
        rows.statistics.wait();
        const auto modified = rows.adjust_scores(work, step, rows.statistics.any_shift());
        rows.weigh();
        rows.differentiate(work, step, modified);
        if constexpr (L::sums_valued) add_chunks<Config>(rows.valued_sum, rows.scores, chunks);
        if constexpr (L::sums_scored) add_chunks<Config>(rows.scored_sum, rows.gradients, chunks);
        // All that was loaded from them has gone into the sums.
        rows.statistics.advance(), rows.statistics.release_previous();
      }
      rows.write(work);
    }
  }
};

}  // namespace vidrial::attention
