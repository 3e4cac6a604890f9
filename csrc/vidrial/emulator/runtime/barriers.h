// Named barriers and mbarriers.
#pragma once

#include "memory.h"

namespace vidrial::emulator {

inline int warps_expected(const NamedBarrier& barrier) {
  return barrier.threads ? barrier.threads / lanes : std::popcount(block->alive);
}

inline void open_if_complete(NamedBarrier& barrier) {
  if (std::popcount(barrier.arrived) < warps_expected(barrier)) return;
  for (const auto& [waiter, result] : barrier.waiters) *result = barrier.conditions, wake(waiter);
  barrier.arrived = barrier.conditions = 0, barrier.waiters.clear();
}

inline std::string barrier_name(int id, int threads) {
  return threads ? text("named barrier ", id) : "__syncthreads";
}

// The hardware counts whole warps.
int named_barrier(int id, int threads, bool wait, bool condition) {
  if (unsigned(id) >= std::size(block->named) || threads < 0 || threads % lanes) {
    fail("uses named barrier ", id, " for ", threads, " threads: there are 16, for whole warps");
  }
  int count = condition;
  collective(threads ? "a named barrier" : "__syncthreads", all_lanes, count,
             [&](auto&& of, uint32_t present) {
               NamedBarrier& barrier = block->named[id];
               const uint32_t own = 1u << thread->warp->index;
               if (barrier.arrived & own) fail("arrives twice at ", barrier_name(id, threads));
               if (barrier.arrived && barrier.threads != threads) {
                 fail("gives barrier ", id,
                      " another count of threads than the warps that are there");
               }
               thread->warp->arrived_at = ++block->clock;
               barrier.arrived |= own, barrier.threads = threads;
               for_each_bit(present, [&](int lane) { barrier.conditions += of(lane); });
               int result = wait ? -1 : 0;
               if (wait) barrier.waiters.emplace_back(thread, &result);
               open_if_complete(barrier);
               if (result >= 0) leave_warp();  // the last to come need not be the first to go on
               while (result < 0) {
                 suspend([&] {
                   return text("at ", barrier_name(id, threads), ", which has ",
                               std::popcount(barrier.arrived), " of its ", warps_expected(barrier),
                               " warps");
                 });
               }
               for_each_bit(present, [&](int lane) { of(lane) = result; });
             });
  return count;
}

inline Mbarrier& mbarrier_at(uint32_t at) {
  const auto found = block->mbarriers.find(at);
  if (found == block->mbarriers.end())
    fail("uses the mbarrier at ", shared_name(at), " before its init");
  return found->second;
}

// An arrival has a negative count, and so have bytes that land.
inline void change(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending += arrivals, barrier.bytes += bytes;
  if (barrier.pending < 0)
    fail("arrives at an mbarrier that has had all its ", barrier.arrivals, " arrivals");
  if (barrier.pending || barrier.bytes) return;
  ++barrier.phase, barrier.pending = barrier.arrivals;
  wake(barrier.waiters);
}

inline void add_copy(Mbarrier& barrier, std::function<void()> land) {
  barrier.copies.push_back(std::move(land));
  wake(barrier.waiters);
}

void mbarrier_init(uint32_t at, int arrivals) {
  check_alignment(at, 8), check_shared(at, 8, Access::write);
  if (arrivals < 1 || arrivals >= 1 << 20) fail("makes an mbarrier for ", arrivals, " arrivals");
  Mbarrier& barrier = block->mbarriers[at];
  if (barrier.copies.size() || barrier.waiters.size())
    fail("makes anew an mbarrier that is in use");
  barrier = {arrivals, arrivals};
}

void mbarrier_arrive(uint32_t at, int bytes) {
  Mbarrier& barrier = mbarrier_at(at);
  thread->warp->arrived_at = ++block->clock;
  change(barrier, -1, bytes);
  leave_warp();  // so that a stage which is released too soon may be refilled at once
}

void mbarrier_wait(uint32_t at, int parity) {
  Mbarrier& barrier = mbarrier_at(at);
  const auto waiting = [&] { return barrier.phase % 2 == (parity & 1); };
  while (waiting()) {
    if (barrier.copies.size()) {
      stall();
      while (waiting() && barrier.copies.size()) complete_oldest(barrier.copies);
      continue;
    }
    barrier.waiters.push_back(thread);
    suspend([&] {
      return text("at the mbarrier at ", shared_name(at), ", whose phase ", barrier.phase,
                  " lacks ", barrier.pending, " of its ", barrier.arrivals, " arrivals and ",
                  barrier.bytes, " bytes");
    });
  }
}

}  // namespace vidrial::emulator
