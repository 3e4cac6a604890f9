// The warps of a block. With a `stack` of 0, one of them only loads. Else all load and compute, and
// a warpgroup holds that many groups of 64 rows. That is for mma.sync, where a loading warp would
// take as many registers as any other.
#pragma once

#include <cuda/std/utility>
#include <vidrial/attention/walk.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config, int ProducerRegisters>
struct TeamOf : Roles<Config::warpgroups, ProducerRegisters> {
  static constexpr int stack = Config::stack;
  static_assert(!stack ||
                (!hopper && !Config::ragged && Config::warpgroups % cute::max(stack, 1) == 0));
  static constexpr int threads =
      (stack ? Config::warpgroups / stack : Config::warpgroups + 1) * warpgroup_threads;
  static constexpr int loading_warps = stack ? threads / warp_threads : 1;

  static VIDRIAL_FN int group_of(int i) {
    return (threads == warpgroup_threads ? 0 : warpgroup_index() * stack) + i;
  }

  // The results of f(0), ..., f(stack - 1).
  template <class F>
  static VIDRIAL_FN auto for_stack(F&& f) {
    return [&]<int... I>(cuda::std::integer_sequence<int, I...>) {
      return cuda::std::array<decltype(f(0)), stack>{f(I)...};
    }(cuda::std::make_integer_sequence<int, stack>{});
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
      : policies(policies),
        schedule(no_ring, policies.sequences, heads),
        span(span),
        walk((job = schedule.next(), start())) {
    take_step();
  }

  VIDRIAL_FN Work rows_of_group(int group) const {
    return {job.batch, job.head, job.row + group * mma_rows};
  }

  // Calls entered() if the next step has another job or head. After the last step, `job` is false.
  template <class F>
  VIDRIAL_FN bool advance(F&& entered) {
    if (!walked) [[likely]]
      return take_step(), true;
    member = step.last() ? 0 : member + 1;
    if (member == 0 && !(job = schedule.next())) return false;
    walk = start();
    return take_step(), entered(), true;
  }

 private:
  VIDRIAL_FN auto start() const {
    return policies.walk({job.batch, job.head * span + member, job.row});
  }

  VIDRIAL_FN void take_step() {
    const Step next = walk.next();
    walked = next.last();
    step = next.of_head(job.head * span + member, member == span - 1);
  }

  const Policies& policies;
  NoRing no_ring;
  typename Policies::Schedule schedule;
  const int span;
  int member = 0;
  bool walked;
  typename Policies::Mask::Walk walk;
};

}  // namespace vidrial::attention
