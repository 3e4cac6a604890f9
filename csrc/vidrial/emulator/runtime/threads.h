// How a thread waits. A warp keeps running until none of its lanes can, which sets warps as far
// apart as their barriers allow.
#pragma once

#include "faults.h"

namespace vidrial::emulator {

inline Thread& next_lane(Warp& warp) {
  const uint32_t ready = std::rotr(warp.ready, grid->first_lane);
  const int next = grid->lanes_descend ? std::bit_width(ready) - 1 : std::countr_zero(ready);
  return warp.threads[(next + grid->first_lane) % lanes];
}

inline void resume(Thread& next, jmp_buf from) {
  thread = &next, stack = next.fiber->stack, threadIdx.x = next.index;
  switch_context(from, next.fiber->context);
}

inline void leave_warp() {
  Fiber* own = thread->fiber;
  thread = nullptr;
  switch_context(own->context, grid->scheduler);
}

inline void count_step() {
  ++grid->steps;
  if (grid->interrupted) [[unlikely]]
    fail("was interrupted");
  if (grid->timed_out) [[unlikely]] {
    grid->stuck = true;
    fail("is still running after ", grid->seconds, " s, the limit of tv.emulate(seconds=...)");
  }
}

// Until another thread wakes it. In a launch that is stuck, it is resumed to give its `reason`.
template <class F>
void suspend(F&& reason) {
  count_step();
  Thread& self = *thread;
  Warp& warp = *self.warp;
  warp.ready &= ~self.bit, self.suspended = true;
  if (warp.ready) resume(next_lane(warp), self.fiber->context);
  else leave_warp();
  self.suspended = false;
  if (grid->reporting) [[unlikely]] {
    if (const std::string why = reason(); why.size())
      grid->waits[why + kernel_frames()].insert(warp.index);
    leave_warp();
  }
}

inline void wake(Thread* waiter) { waiter->warp->ready |= waiter->bit; }

inline void wake(Waiters& waiters) {
  for (Thread* waiter : waiters) wake(waiter);
  waiters.clear();
}

// Until no warp of the block is ready.
inline void stall() {
  thread->warp->stalled |= thread->bit;
  suspend([] { return std::string(); });
}

void yield_to_blocks() {
  grid->leave_block = true;
  stall();
}

// A clock that only its readers move, so that a launch repeats whatever the machine.
uint64_t nanoseconds() {
  count_step();
  return grid->nanoseconds += 100'000;
}

// Gathers the lanes of `mask` that have not exited. The last to come calls execute(operands of a
// lane, the set of lanes) for all of them.
template <class Operands, class F>
void collective(const char* instruction, uint32_t mask, Operands& operands, F&& execute) {
  Thread& self = *thread;
  Warp& warp = *self.warp;
  if (!(mask & self.bit)) fail("is not in the mask of its own ", instruction);
  self.instruction = instruction, self.mask = mask, self.operands = &operands;
  warp.converged |= self.bit;
  const auto absent = [&] {
    uint32_t set = mask & warp.alive & ~warp.converged;
    if (set) return set;
    for_each_bit(mask & warp.alive, [&](int lane) {
      const Thread& other = warp.threads[lane];
      set |= other.instruction == instruction && other.mask == mask ? 0 : other.bit;
    });
    return set;
  };
  while (absent()) {
    suspend([&] {
      // Once all have come, the last one speaks for them.
      return warp.converged & self.bit ? text("at ", instruction, " for their other lanes") : "";
    });
    if (!self.instruction) return;
  }
  const uint32_t present = mask & warp.alive;
  warp.converged &= ~present;
  execute(
      [&](int lane) -> Operands& { return *static_cast<Operands*>(warp.threads[lane].operands); },
      present);
  for_each_bit(present, [&](int lane) { warp.threads[lane].instruction = nullptr; });
  warp.ready |= present;
}

// For an instruction that needs all 32 lanes.
template <class Operands, class F>
void whole_warp(const char* instruction, Operands& operands, F&& execute) {
  collective(instruction, all_lanes, operands, [&](auto&& of, uint32_t present) {
    if (present != all_lanes) fail("runs ", instruction, " in a warp that lacks some of its lanes");
    execute(of);
  });
}

}  // namespace vidrial::emulator
