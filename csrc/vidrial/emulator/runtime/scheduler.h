// Runs the clusters of a grid, their blocks and those blocks' warps, each in a random order.
#pragma once

#include <memory>

#include "clusters.h"

namespace vidrial::emulator {

inline size_t random_below(size_t limit) { return grid->random() % limit; }

[[noreturn]] inline void run_thread() {
  grid->kernel->run(grid->arguments);
  Warp& warp = *thread->warp;
  if (thread->store_reads.size()) fail("exits before arch::tma_wait_for_store_reads");
  if (warp.pieces_of_group.size()) fail("exits before the gemm_wait of a product");
  leave_cluster();
  std::ranges::move(thread->store_writes, std::back_inserter(grid->tma_writes));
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
  if (block) std::ranges::copy(grid->shared, block->saved_shared().begin());
  block = &next, blockIdx = next.index;
  if (block->threads.empty()) start_block();
  else std::ranges::copy(block->saved_shared(), grid->shared.begin());
}

inline Warp* any_warp_with(uint32_t Warp::* set) {
  Warp* found[32];
  size_t count = 0;
  for (Warp& warp : block->warps) {
    if (warp.*set) found[count++] = &warp;
  }
  return count ? found[random_below(count)] : nullptr;
}

// Until no warp can go on, or one of its threads may be waiting for another block.
inline void run_block() {
  while (block->alive && !grid->leave_block) {
    Warp* warp = any_warp_with(&Warp::ready);
    // Else a warp that polls, and is always ready, would hold up all asynchronous work.
    if (!warp || random_below(1 << 12) == 0) {
      if (Warp* stalled = any_warp_with(&Warp::stalled)) {
        warp = stalled, warp->ready |= std::exchange(warp->stalled, 0);
      }
    }
    if (!warp) return;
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

inline bool has_exited(const Block& x) { return x.threads.size() && !x.alive; }

inline bool can_run(const Block& x) {
  return x.threads.empty() ||
         std::ranges::any_of(x.warps, [](const Warp& warp) { return warp.ready || warp.stalled; });
}

// Until it ends, or may be waiting for another cluster. A block runs on until it must wait, which
// sets the blocks as far apart as their barriers allow.
inline void run_cluster() {
  for (grid->leave_block = false; cluster->threads && !grid->leave_block;) {
    std::vector<Block*> found;
    for (Block& each : cluster->blocks) {
      if (can_run(each)) found.push_back(&each);
    }
    if (found.empty()) {
      const char* scope = cluster->blocks.size() > 1 ? "the cluster of " : "";
      grid->stuck = true;
      end_with(text("deadlock in ", scope, block_name(cluster->blocks[0]), "\n"));
    }
    enter(*found[found.size() > 1 ? random_below(found.size()) : 0]);
    run_block();
    if (!block->alive) check_nothing_is_loading(), block = nullptr;
  }
}

using Resident = std::vector<std::unique_ptr<Cluster>>;

// Clusters get multiprocessors in the order of their indices. A kernel can count on no more blocks
// being resident than its launch bounds ask for.
inline void run_grid(Resident& resident) {
  const auto [x, y, z] = gridDim;
  const uint64_t count = uint64_t(x) * y * z;
  const int size = grid->kernel->blocks_per_cluster;
  const size_t room = size_t(grid->multiprocessors) / size * grid->kernel->blocks_per_sm;
  for (uint64_t next = 0; next < count || resident.size();) {
    while (next < count && resident.size() < room) {
      resident.emplace_back(new Cluster{std::vector<Block>(size), size * grid->kernel->threads});
      for (Block& added : resident.back()->blocks)
        added.index = {unsigned(next % x), unsigned(next / x % y), unsigned(next / x / y)}, ++next;
    }
    const auto chosen = resident.begin() + random_below(resident.size());
    cluster = chosen->get();
    run_cluster();
    if (!cluster->threads) resident.erase(chosen);
  }
  for (const auto& write : grid->tma_writes) write();
}

// Who waits where in the current block.
inline std::string describe_block() {
  for (Thread& waiter : block->threads) {
    if (waiter.suspended) resume(waiter, grid->scheduler);
  }
  std::string report;
  for (const auto& [wait, warps] : std::exchange(grid->waits, {})) {
    std::string names;
    for (const int warp : warps) names += text(names.empty() ? "" : ", ", warp);
    report += text("threads of warp", warps.size() > 1 ? "s " : " ", names, " wait ", wait);
  }
  return report;
}

// Of the cluster that is stuck.
inline std::string describe_waits() {
  std::string report;
  visitor = nullptr;
  for (Block& each : cluster->blocks) {
    block = &each;
    if (cluster->blocks.size() > 1)
      report += block_name() + (has_exited(each) ? " has exited\n" : ":\n");
    report += describe_block();
  }
  return report;
}

}  // namespace vidrial::emulator
