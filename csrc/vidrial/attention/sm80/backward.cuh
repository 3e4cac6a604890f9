// The backward's main loop for mma.sync, which has the shape of the forward's.
#pragma once

#include <vidrial/attention/backward_rows.cuh>

namespace vidrial::attention {

template <class Config, class MakeRows, class L = BackwardLayouts<Config>>
VIDRIAL_FN void multistage_backward(typename L::Shared& shared, MakeRows&& make_rows,
                                    typename L::Inputs in,
                                    const typename L::Queries::Tensors& d_queries, unsigned heads,
                                    const typename L::Policies& policies) {
  using Scored = typename L::Scored;
  using Valued = typename L::Valued;
  constexpr int mma_m = Config::mma_m;
  auto rows = L::Roles::for_mma_m([&](int i) { return make_rows(L::Roles::group_of(i)); });
  PipelineConsumer<typename Scored::Stream> scored(shared.scored());
  PipelineConsumer<typename Valued::Stream> valued(shared.valued());

  typename L::Exchange exchange(shared.exchange(), d_queries);

  Steps ahead = [&] {
    if constexpr (!L::fused) return Steps(policies, heads, in.span_of(heads));
    else
      return Steps(policies,
                   {shared.jobs(), policies.sequences, heads, unsigned(d_queries.interleaved)},
                   in.span_of(heads));
  }();
  if (L::fused && !ahead.job) return;  // the other blocks have taken them all
  PipelineProducer next_resident(shared.resident());
  PipelineProducer next_scored(shared.scored());
  PipelineProducer next_valued(shared.valued());
  typename L::Mask::Loader mask(shared.mask(), policies.mask);
  typename L::Statistics::Loader statistics(shared.statistics(), in.statistics);
  typename Scored::Streamed::Copier scored_copier(in.scored.global().matrix(0, 0));
  typename Valued::Streamed::Copier valued_copier(in.valued.global().matrix(0, 0));
  const auto key_head = [&] { return int(ahead.job.head / (heads / in.key_heads())); };
  const auto enter_head = [&] {
    const int head = L::rows_are_keys ? ahead.step.head : key_head();
    scored_copier.move_to(in.scored.global().matrix(ahead.job.batch, head));
    valued_copier.move_to(in.valued.global().matrix(ahead.job.batch, head));
  };
  const auto load_step = [&] {
    scored_copier.load(next_scored.next().view(), ahead.step.col());
    valued_copier.load(next_valued.next().view(), ahead.step.col());
    statistics.push(ahead.job, ahead.step, policies.sequences.cols(ahead.job));
    mask.push(ahead.job, ahead.step);
  };
  const auto load_resident = [&] {
    const int head = L::rows_are_keys ? key_head() : ahead.job.head;
#pragma unroll 1
    for (int group = 0; group < Config::warpgroups; ++group) {
      const int corner[] = {ahead.job.batch, head, ahead.rows_of_group(group).row, 0};
      next_resident.push(0, NoMetadata{}, [&](auto& tiles, arch::Barrier& done) {
        in.resident_scored.load(tiles.scored(), corner, done);
        if constexpr (L::sums_scored) in.resident_valued.load(tiles.valued(), corner, done);
      });
    }
  };

  for (enter_head(), load_step(), load_resident(); ahead.job;) {
    const auto work =
        L::Roles::for_mma_m([&](int i) { return ahead.rows_of_group(rows[i].warpgroup); });
    sync_copies();
    unroll<mma_m>([&](int i) { rows[i].begin(work[i], work[i]), rows[i].clear_sums(); });

    while (true) {
      const Step step = ahead.step;
      if (ahead.advance(enter_head)) load_step();

      if constexpr (L::fused) exchange.begin(rows[0], work[0], step);
      bool shifted = false;
      unroll<mma_m>([&](int i) {
        shifted |= rows[i].statistics.any_shift();
        rows[i].scoring.mask.prefetch(work[i], step);
        fill(rows[i].scores, 0.f), fill(rows[i].gradients, 0.f);
      });
      gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].scores; },
                           [&](int i) -> decltype(auto) { return rows[i].scored_operand(); },
                           Scored::unpadded(scored.tile()));
      const auto capped =
          L::Roles::for_mma_m([&](int i) { return rows[i].adjust_scores(work[i], step, shifted); });

      // The exponentials run between the steps of this product, and the rest between those of the
      // sums.
      unroll<mma_m>([&](int i) { rows[i].weigh(); });
      if constexpr (L::sums_scored) {
        gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].gradients; },
                             [&](int i) -> decltype(auto) { return rows[i].valued_operand(); },
                             Valued::unpadded(valued.tile()));
      }
      if (!L::fused && step.last() && ahead.job) [[unlikely]]
        __syncthreads(), load_resident();

      unroll<mma_m>([&](int i) {
        rows[i].differentiate(work[i], step, capped[i]);
        rows[i].score_gradients = convert<typename L::T>(rows[i].gradients);
        rows[i].weights = convert<typename L::T>(rows[i].scores);
        rows[i].statistics.advance();
      });
      if constexpr (L::sums_valued) {
        gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].valued_sum; },
                             [&](int i) -> auto& { return rows[i].weights; },
                             Valued::unpadded(valued.tile()).transposed());
      }
      if constexpr (L::sums_scored) {
        gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].scored_sum; },
                             [&](int i) -> auto& { return rows[i].score_gradients; },
                             Scored::unpadded(scored.tile()).transposed());
      }
      scored.pop(), valued.pop();
      if constexpr (L::fused) exchange.add(rows[0], work[0], step);
      else if (!step.last()) sync_copies();
      if (step.last()) break;
    }
    if (L::fused && ahead.job) load_resident();
    unroll<mma_m>([&](int i) { rows[i].write(work[i]); });
  }
}

}  // namespace vidrial::attention
