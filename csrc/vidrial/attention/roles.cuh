// The warps of a block. With an `mma_m` of 0, one of them only loads. Else all load and compute,
// and a warpgroup holds that many groups of 64 rows. That is for mma.sync, where a loading warp
// would take as many registers as any other.
#pragma once

#include <cuda/std/utility>
#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config, int ProducerRegisters>
struct RolesOf : WarpRoles<Config::warpgroups, ProducerRegisters> {
  static constexpr int mma_m = Config::mma_m;
  static_assert(!mma_m || (!Arch::has_wgmma && !Config::ragged &&
                           Config::warpgroups % cute::max(mma_m, 1) == 0));
  static constexpr int threads =
      (mma_m ? Config::warpgroups / mma_m : Config::warpgroups + 1) * warpgroup_threads;
  static constexpr int loading_warps = mma_m ? threads / warp_threads : 1;

  static VIDRIAL_FN int group_of(int i) {
    return (threads == warpgroup_threads ? 0 : warpgroup_index() * mma_m) + i;
  }

  // The results of f(0), ..., f(mma_m - 1).
  template <class F>
  static VIDRIAL_FN auto for_mma_m(F&& f) {
    return [&]<int... I>(cuda::std::integer_sequence<int, I...>) {
      return cuda::std::array<decltype(f(0)), mma_m>{f(I)...};
    }(cuda::std::make_integer_sequence<int, mma_m>{});
  }
};

// What a loading warp does in loops, as a cursor that a computing warp can move now and then.
template <class Policies>
class Steps {
 public:
  Work job;
  Step step;

  // Each of the jobs' `heads` spans so many query heads.
  VIDRIAL_FN Steps(const Policies& policies, int heads, int span)
      : Steps(policies, {{}, policies.sequences, unsigned(heads)}, span) {}

  VIDRIAL_FN Steps(const Policies& policies, typename Policies::Scheduler jobs, int span)
      : policies(policies),
        scheduler(jobs),
        span(span),
        iterator((job = scheduler.next(), start())) {
    take_step();
  }

  VIDRIAL_FN Work rows_of_group(int group) const {
    return {job.batch, job.head, job.row + group * mma_rows};
  }

  // Calls entered() if the next step has another job or head. After the last step, `job` is
  // false.
  template <class F>
  VIDRIAL_FN bool advance(F&& entered) {
    if constexpr (Policies::heads_innermost) {
      if (!step.last()) [[likely]] {
        if (++member == span) member = 0, take_step();
        else step = in_head(Step(step.col(), false, exhausted));
        if (span > 1) entered();
        return true;
      }
    } else if (!exhausted) [[likely]] {
      return take_step(), true;
    }
    member = step.last() ? 0 : member + 1;
    if (member == 0 && !(job = scheduler.next())) return false;
    iterator = start();
    return take_step(), entered(), true;
  }

 private:
  VIDRIAL_FN auto start() const {
    return policies.tile_iterator({job.batch, job.head * span + member, job.row});
  }

  VIDRIAL_FN void take_step() {
    const Step next = iterator.next();
    exhausted = next.last();
    step = in_head(next);
  }

  VIDRIAL_FN Step in_head(Step tile) const {
    return tile.of_head(job.head * span + member, member == span - 1);
  }

  const Policies& policies;
  typename Policies::Scheduler scheduler;
  const int span;
  int member = 0;
  bool exhausted;
  typename Policies::Mask::TileIterator iterator;
};

}  // namespace vidrial::attention
