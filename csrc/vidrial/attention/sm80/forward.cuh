// The forward's main loop for mma.sync. Every warp has a share in loading the next tiles, and then
// computes on those that have come.
#pragma once

#include <vidrial/attention/forward_rows.cuh>

namespace vidrial::attention {

template <class Config, class MakeRows, class L = ForwardLayouts<Config>>
VIDRIAL_FN void multistage_forward(typename L::Shared& shared, MakeRows&& make_rows,
                                   const typename L::Queries& q, const typename L::Keys& k,
                                   const typename L::Values& v,
                                   const typename L::Policies& policies) {
  constexpr int mma_m = Config::mma_m;
  auto rows = L::Roles::for_mma_m([&](int i) { return make_rows(L::Roles::group_of(i)); });
  PipelineConsumer<typename L::KeyPipeline> keys(shared.keys());
  PipelineConsumer<typename L::ValuePipeline> values(shared.values());

  Steps ahead(policies, q.size(1), 1);
  PipelineProducer next_queries(shared.queries());
  PipelineProducer next_keys(shared.keys());
  PipelineProducer next_values(shared.values());
  typename L::Mask::Loader mask(shared.mask(), policies.mask);
  typename L::Keys::Copier key_copier(k.global().matrix(0, 0));
  typename L::Values::Copier value_copier(v.global().matrix(0, 0));
  const auto enter_head = [&] {
    const int head = ahead.job.head / (unsigned(q.size(1)) / k.size(1));
    key_copier.move_to(k.global().matrix(ahead.job.batch, head));
    value_copier.move_to(v.global().matrix(ahead.job.batch, head));
  };
  const auto load_step = [&] {
    key_copier.load(next_keys.next().view(), ahead.step.col());
    value_copier.load(next_values.next().view(), ahead.step.col());
    mask.push(ahead.job, ahead.step);
  };
  const auto load_queries = [&] {
#pragma unroll 1
    for (int group = 0; group < Config::warpgroups; ++group) {
      const Work own = ahead.rows_of_group(group);
      next_queries.push(q, {own.batch, own.head, own.row, 0});
    }
  };

  for (enter_head(), load_step(), load_queries(); ahead.job;) {
    const auto work =
        L::Roles::for_mma_m([&](int i) { return ahead.rows_of_group(rows[i].warpgroup); });
    sync_copies();
    unroll<mma_m>(
        [&](int i) { rows[i].begin(work[i]), rows[i].softmax.clear(), fill(rows[i].output, 0.f); });

    while (true) {
      const Step step = ahead.step;
      if (ahead.advance(enter_head)) load_step();

      unroll<mma_m>(
          [&](int i) { rows[i].scoring.mask.prefetch(work[i], step), fill(rows[i].scores, 0.f); });
      gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].scores; },
                           [&](int i) -> decltype(auto) { return rows[i].query_operand(); },
                           keys.tile().template first_cols<Config::head_size>());
      if (step.last() && ahead.job) [[unlikely]]
        __syncthreads(), load_queries();

      bool may_pass_limit = false;
      unroll<mma_m>([&](int i) { rows[i].scoring.apply(rows[i].scores, work[i], step); });
      unroll<mma_m>(
          [&](int i) { may_pass_limit |= rows[i].softmax.may_pass_limit(rows[i].scores); });
      if (any_lane(may_pass_limit)) [[unlikely]] {
        unroll<mma_m>([&](int i) {
          rows[i].softmax.update_running_max(rows[i].scores),
              rows[i].softmax.rescale(rows[i].output);
        });
      }

      // With no branch from here on, the exponentials run between the steps of the product.
      unroll<mma_m>([&](int i) {
        rows[i].softmax.exponentiate(rows[i].scores), rows[i].keep_weights(work[i], step);
      });
      gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].output; },
                           [&](int i) -> auto& { return rows[i].weights; },
                           values.tile().template first_cols<Config::value_size>().transposed());
      keys.pop(), values.pop();
      if (step.last()) break;
      sync_copies();
    }
    unroll<mma_m>([&](int i) { rows[i].write(work[i], rows[i].softmax); });
  }
}

}  // namespace vidrial::attention
