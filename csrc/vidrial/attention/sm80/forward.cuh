// The forward's main loop for mma.sync. Every warp has a share in loading the next tiles, and then
// computes on those that have come. With two stages, a step loads the next one's keys and values.
// With one, as in FlashAttention-2, values load under the scores and keys under the weighted sum.
#pragma once

#include <vidrial/attention/forward_rows.cuh>

namespace vidrial::attention {

// Loads the block's tiles, one step ahead of their use and on across jobs.
template <class Config, class L = ForwardLayouts<Config>>
class MultistageLoader {
  typename L::Policies::Scheduler scheduler;

 public:
  Work job;  // false after the last one
  Step step;

  VIDRIAL_FN MultistageLoader(typename L::Shared& shared, const typename L::Queries& q,
                              const typename L::Keys& k, const typename L::Values& v,
                              const typename L::Policies& policies)
      : scheduler({}, policies.sequences, q.size(1)),
        job(scheduler.next()),
        q(q),
        k(k),
        v(v),
        policies(policies),
        iterator(policies.tile_iterator(job)),
        queries(shared.queries()),
        keys(shared.keys()),
        values(shared.values()),
        mask(shared.mask(), policies.mask),
        key_copier(k.global().matrix(0, 0)),
        value_copier(v.global().matrix(0, 0)) {
    enter_head(), load_next_step(false), load_queries();
  }

  VIDRIAL_FN Work rows_of_group(int group) const {
    return {job.batch, job.head, job.row + group * mma_rows};
  }

  // Of the next job, if this step is its job's `last`. With one stage, its values have to wait.
  VIDRIAL_FN void load_next_step(bool last) {
    if (last) [[unlikely]] {
      if (!(job = scheduler.next())) return;
      iterator = policies.tile_iterator(job), enter_head();
    }
    step = iterator.next().of_head(job.head, true);
    key_copier.load(aligned(keys.next().view()), step.col());
    if constexpr (Config::stages > 1) load_values();
    mask.push(job, step);
  }

  VIDRIAL_FN void load_values() { value_copier.load(aligned(values.next().view()), step.col()); }

  VIDRIAL_FN void load_queries() {
#pragma unroll 1
    for (int group = 0; group < Config::warpgroups; ++group) {
      queries.push(q, {job.batch, job.head, rows_of_group(group).row, 0});
    }
  }

 private:
  VIDRIAL_FN void enter_head() {
    const int head = job.head / (unsigned(q.size(1)) / k.size(1));
    key_copier.move_to(k.global().matrix(job.batch, head));
    value_copier.move_to(v.global().matrix(job.batch, head));
  }

  // As every tile is, but the compiler cannot see that.
  template <class View>
  static VIDRIAL_FN View aligned(View tile) {
    return {tile.origin & -View::swizzle_bytes};
  }

  const typename L::Queries& q;
  const typename L::Keys& k;
  const typename L::Values& v;
  const typename L::Policies& policies;
  typename L::Mask::TileIterator iterator;
  PipelineProducer<typename L::QueryPipeline> queries;
  PipelineProducer<typename L::KeyPipeline> keys;
  PipelineProducer<typename L::ValuePipeline> values;
  typename L::Mask::Loader mask;
  typename L::Keys::Copier key_copier;
  typename L::Values::Copier value_copier;
};

template <class Config, class MakeRows, class L = ForwardLayouts<Config>>
VIDRIAL_FN void multistage_forward(typename L::Shared& shared, MakeRows&& make_rows,
                                   const typename L::Queries& q, const typename L::Keys& k,
                                   const typename L::Values& v,
                                   const typename L::Policies& policies) {
  constexpr int mma_m = Config::mma_m;
  constexpr bool one_stage = Config::stages == 1;
  constexpr bool short_of_registers = mma_m > 1 && Config::value_size > 64;
  auto rows = L::Roles::for_mma_m([&](int i) { return make_rows(L::Roles::group_of(i)); });
  PipelineConsumer<typename L::KeyPipeline> keys(shared.keys());
  PipelineConsumer<typename L::ValuePipeline> values(shared.values());
  MultistageLoader<Config> ahead(shared, q, k, v, policies);

  const auto key_tile = [&] { return keys.tile().template first_cols<Config::head_size>(); };
  const auto value_tile = [&] {
    return values.tile().template first_cols<Config::value_size>().transposed();
  };
  const OperandOffsets<decltype(rows[0].query_tile()), true> query_offsets;
  const OperandOffsets<decltype(key_tile()), false> key_offsets;
  const OperandOffsets<decltype(value_tile()), false> value_offsets;
  const auto query_operand = [&](int i) -> decltype(auto) {
    if constexpr (Config::queries_in_registers) return rows[i].query_operand();
    else return query_offsets.in(rows[i].query_tile());
  };

  while (ahead.job) {
    const auto work =
        L::Roles::for_mma_m([&](int i) { return ahead.rows_of_group(rows[i].warpgroup); });
    sync_copies();
    unroll<mma_m>(
        [&](int i) { rows[i].begin(work[i]), rows[i].softmax.clear(), fill(rows[i].output, 0.f); });

    const auto attend = [&](bool last) __attribute__((always_inline)) {
      const Step step = ahead.step;
      one_stage ? ahead.load_values() : ahead.load_next_step(last);

      unroll<mma_m>(
          [&](int i) { rows[i].scoring.mask.prefetch(work[i], step), fill(rows[i].scores, 0.f); });
      gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].scores; }, query_operand,
                           key_offsets.in(key_tile()));
      if constexpr (one_stage) sync_copies(), ahead.load_next_step(last);
      if (last && ahead.job) {
        if constexpr (!one_stage) __syncthreads();
        ahead.load_queries();
      }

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
        if constexpr (short_of_registers) rows[i].softmax.exponentiate_in_slices(rows[i].scores);
        else rows[i].softmax.exponentiate(rows[i].scores);
        rows[i].keep_weights(work[i], step);
      });
      gemm_add_each<mma_m>([&](int i) -> auto& { return rows[i].output; },
                           [&](int i) -> auto& { return rows[i].weights; },
                           value_offsets.in(value_tile()));
      keys.pop(), values.pop();
    };

    // The last step is peeled, which keeps the change of job out of the loop.
    while (!ahead.step.last()) attend(false), sync_copies();
    attend(true);
    unroll<mma_m>([&](int i) { rows[i].write(work[i], rows[i].softmax); });
  }
}

}  // namespace vidrial::attention
