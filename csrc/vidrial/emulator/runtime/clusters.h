// The barrier of a cluster, distributed shared memory and TMA's multicast.
#pragma once

#include "copies.h"

namespace vidrial::emulator {

inline void open_if_complete(Cluster& own) {
  if (!own.arrived || own.arrived < own.threads) return;
  ++own.phase, own.arrived = 0;
  wake(own.waiters);
}

inline bool is_at_cluster_barrier() { return thread->cluster_arrivals > cluster->phase; }

void cluster_arrive() {
  require_sm90("a cluster's barrier");
  if (thread->cluster_arrivals > thread->cluster_waits)
    fail("arrives twice at the cluster's barrier");
  thread->warp->arrived_at = ++block->clock;
  ++thread->cluster_arrivals, ++cluster->arrived;
  open_if_complete(*cluster);
}

void cluster_wait() {
  if (thread->cluster_arrivals != ++thread->cluster_waits)
    fail("waits at the cluster's barrier before it has arrived there");
  while (is_at_cluster_barrier()) {
    cluster->waiters.push_back(thread);
    suspend([] {
      return text("at the cluster's barrier, which has ", cluster->arrived, " of its ",
                  cluster->threads, " threads");
    });
  }
}

inline void leave_cluster() {
  cluster->arrived -= is_at_cluster_barrier(), --cluster->threads;
  open_if_complete(*cluster);
}

inline Block& block_of_rank(int rank) {
  require_sm90("a cluster");
  if (size_t(rank) >= cluster->blocks.size())
    fail("asks for the block of rank ", rank, " in a cluster of ", cluster->blocks.size());
  return cluster->blocks[rank];
}

// While f runs, the checks and the barriers are the peer's. Its bytes stay where they are saved.
template <class F>
void visit(Block& peer, F&& f) {
  if (&peer == block) return f();
  if (!cluster->phase) {
    fail("touches the shared memory of ", block_name(peer),
         ", which may not have started: no barrier of the cluster has opened");
  }
  if (!peer.alive) fail("touches the shared memory of ", block_name(peer), ", which has exited");
  visitor = std::exchange(block, &peer);
  f();
  block = std::exchange(visitor, nullptr);
}

void* map_shared_rank(const void* pointer, int rank) {
  if (!holds(grid->shared, pointer)) fail("maps an address outside its shared memory to a peer");
  Block& peer = block_of_rank(rank);
  return (&peer == block ? grid->shared : peer.saved_shared()).data() + shared_offset(pointer);
}

// False if the address is in no peer's shared memory.
inline bool check_peers_shared(const void* at, size_t bytes, Access access) {
  for (Block& peer : cluster->blocks) {
    if (&peer == block || !holds(peer.saved_shared(), at)) continue;
    const uint32_t offset = static_cast<const char*>(at) - peer.saved_shared().data();
    visit(peer, [&] { check_shared(offset, bytes, access); });
    return true;
  }
  return false;
}

void mbarrier_arrive_at_rank(uint32_t at, int rank) {
  if (&block_of_rank(rank) == block) return mbarrier_arrive(at, 0);
  visit(block_of_rank(rank), [&] {
    Mbarrier& barrier = mbarrier_at(at);
    const int phase = barrier.phase;
    change(barrier, -1, 0);
    grid->leave_block |= barrier.phase != phase;  // so that the peer may refill a stage at once
  });
  leave_warp();
}

void tma_multicast(uint32_t to, const abi::TensorMap& map, const int* at, uint32_t done,
                   uint32_t ranks) {
  const std::vector<Copy> pieces = pieces_of(map, at, to, Access::read);
  for_each_bit(ranks,
               [&](int rank) { visit(block_of_rank(rank), [&] { start_load(pieces, done); }); });
}

}  // namespace vidrial::emulator
