// Runs the blocks of a grid, and the warps of a block, in a random order.
#pragma once

#include <memory>

#include "barriers.h"

namespace vidrial::emulator {

inline size_t random_below(size_t limit) { return grid->random() % limit; }

[[noreturn]] inline void run_thread() {
  grid->kernel->run(grid->arguments);
  Warp& warp = *thread->warp;
  if (thread->store_reads.size()) fail("exits before arch::tma_wait_for_store_reads");
  if (warp.pieces_of_group.size()) fail("exits before the gemm_wait of a product");
  warp.alive &= ~thread->bit, warp.ready |= warp.converged;
  if (!warp.alive) block->alive &= ~(1u << warp.index), open_if_complete(block->named[0]);
  warp.ready &= ~thread->bit;
  if (warp.ready) resume(next_lane(warp), thread->fiber->context);
  leave_warp();
  __builtin_unreachable();
}

inline uint32_t lowest_bits(int count) { return count < 32 ? (1u << count) - 1 : ~0u; }

inline void start_block() {
  const Kernel& kernel = *grid->kernel;
  const int warps = (kernel.threads + lanes - 1) / lanes;
  const int registers = std::min(65536 / (warps * lanes * kernel.blocks_per_sm), 255) / 8 * 8;
  block->threads.resize(kernel.threads), block->warps.reserve(warps);
  for (int i = 0; i < kernel.threads; ++i) {
    Thread& added = block->threads[i];
    if (i % lanes == 0) {
      const uint32_t alive = lowest_bits(kernel.threads - i);
      block->warps.push_back({&added, i / lanes, alive, alive, 0, 0, registers});
    }
    added.warp = &block->warps.back(), added.index = i, added.bit = 1u << i % lanes;
    added.fiber = Fiber::take(run_thread);
  }
  block->alive = lowest_bits(warps);
  block->follows_earlier_kernels = !kernel.starts_early;
  block->pieces.resize(grid->shared.size() / piece_bytes + 1);
  std::ranges::fill(grid->shared, '\xff');  // NaN in every type of float
}

inline void enter(Block& next) {
  if (block == &next) return;
  if (block) block->saved_shared.assign(grid->shared.begin(), grid->shared.end());
  block = &next, blockIdx = next.index;
  if (block->threads.empty()) start_block();
  else std::ranges::copy(block->saved_shared, grid->shared.begin());
}

inline Warp* any_warp_with(uint32_t Warp::* set) {
  Warp* found[32];
  size_t count = 0;
  for (Warp& warp : block->warps) {
    if (warp.*set) found[count++] = &warp;
  }
  return count ? found[random_below(count)] : nullptr;
}

// Until it ends, or one of its threads may be waiting for another block.
inline void run_block() {
  for (grid->leave_block = false; block->alive && !grid->leave_block;) {
    Warp* warp = any_warp_with(&Warp::ready);
    // Else a warp that polls, and is always ready, would hold up all asynchronous work.
    if (!warp || random_below(1 << 12) == 0) {
      if (Warp* stalled = any_warp_with(&Warp::stalled)) {
        warp = stalled, warp->ready |= std::exchange(warp->stalled, 0);
      }
    }
    if (!warp) grid->stuck = true, end_with(text("deadlock in ", block_name(), "\n"));
    grid->first_lane = random_below(lanes), grid->lanes_descend = random_below(2);
    resume(next_lane(*warp), grid->scheduler);
  }
}

inline void check_nothing_is_loading() {
  const auto found = std::ranges::find_if(block->pieces, [](const Piece& x) { return x.loading; });
  if (found == block->pieces.end()) return;
  const uint32_t offset = (found - block->pieces.begin()) * piece_bytes;
  end_with(text(block_name(), " ends while an asynchronous copy is filling ", shared_name(offset),
                "\n"));
}

// Blocks get a multiprocessor in the order of their indices. A kernel can count on no more of them
// being resident than its launch bounds ask for.
inline void run_grid(std::vector<std::unique_ptr<Block>>& resident) {
  const auto [x, y, z] = gridDim;
  const uint64_t count = uint64_t(x) * y * z;
  const size_t room = size_t(grid->multiprocessors) * grid->kernel->blocks_per_sm;
  for (uint64_t next = 0; next < count || resident.size();) {
    for (; next < count && resident.size() < room; ++next) {
      resident.push_back(std::make_unique<Block>());
      resident.back()->index = {unsigned(next % x), unsigned(next / x % y), unsigned(next / x / y)};
    }
    const auto chosen = resident.begin() + random_below(resident.size());
    enter(**chosen);
    run_block();
    if (block->alive) continue;
    check_nothing_is_loading();
    block = nullptr, resident.erase(chosen);
  }
  for (const auto& write : grid->tma_writes) write();
}

// Who waits where, in the block that is stuck.
inline std::string describe_waits() {
  for (Thread& waiter : block->threads) {
    if (waiter.suspended) resume(waiter, grid->scheduler);
  }
  std::string report;
  for (const auto& [wait, warps] : grid->waits) {
    std::string names;
    for (const int warp : warps) names += text(names.empty() ? "" : ", ", warp);
    report += text("threads of warp", warps.size() > 1 ? "s " : " ", names, " wait ", wait);
  }
  return report;
}

}  // namespace vidrial::emulator
