// The state of a launch: its grid, clusters, blocks, warps and threads.
#pragma once

#include <vidrial/emulator/instructions.h>

#include <bit>
#include <csignal>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fiber.h"

namespace vidrial::emulator {

inline constexpr int lanes = 32, piece_bytes = 16;
inline constexpr uint32_t all_lanes = ~0u;

// A tensor's bytes, as runs of contiguous ones. The outermost dimension comes first.
struct Tensor {
  const char* name;
  const char* data;
  size_t span, run, rank, sizes[abi::max_rank], strides[abi::max_rank];
  bool writable;
};

// torch_vidrial/jit/emulator/launch.py fills these two.
struct Launch {
  const Kernel* kernel;
  const char* arguments;
  size_t argument_bytes;
  const Tensor* tensors;
  size_t tensor_count;
  uint3 blocks;
  unsigned multiprocessors;
  uint64_t seed;
  double seconds;
};

// Asynchronous work. It is done only once a thread waits for it and no other can run.
using InFlight = std::deque<std::function<void()>>;

inline void complete_oldest(InFlight& work) {
  const auto oldest = std::move(work.front());
  work.pop_front();
  oldest();
}

struct Warp;

struct Copy {
  uint32_t to;
  const void* from;
  int size, bytes;
};

struct Thread {
  Fiber* fiber = nullptr;
  Warp* warp;
  int index;
  uint32_t bit;  // of its lane
  bool suspended = false;

  // The collective that it waits in.
  const char* instruction = nullptr;
  uint32_t mask;
  void* operands;

  const void* last_read = nullptr;
  int rereads = 0;

  std::vector<Copy> copies;  // of cp.async, in flight
  size_t copies_done = 0;
  std::vector<size_t> copy_groups;    // where each ends, in the count of all its copies
  std::vector<uint32_t> store_reads;  // the pieces that its TMA stores are reading
  size_t committed_reads = 0;
  std::vector<std::function<void()>> store_writes;  // what those stores have yet to write
  size_t committed_writes = 0;
  int product_groups = 0;
  int cluster_arrivals = 0, cluster_waits = 0;
};

// What a warp's WGMMAs have summed so far. Its registers get it when `group` is waited for.
struct Accumulator {
  float* registers[lanes];
  int cols, group;
  bool integers;  // in the registers. Floats hold their sums exactly, up to a depth of 1,024.
  std::vector<float> sums;
};

struct Warp {
  Thread* threads;
  int index;
  uint32_t alive, ready, stalled = 0, converged = 0;  // sets of lanes
  int registers;
  uint32_t arrived_at = 0, fenced_at = 0;  // on the block's clock
  std::vector<Accumulator> accumulators;
  std::map<int, std::vector<uint32_t>> pieces_of_group;  // that WGMMAs are reading
};

using Waiters = std::vector<Thread*>;

struct NamedBarrier {
  uint32_t arrived = 0;  // a set of warps
  int threads, conditions = 0;
  std::vector<std::pair<Thread*, int*>> waiters;
};

struct Mbarrier {
  int arrivals, pending, bytes = 0, phase = 0;
  InFlight copies;
  Waiters waiters;
};

// Who is using 16 bytes of shared memory.
struct Piece {
  uint8_t loading;  // a set of its four words
  uint8_t writer;   // the warp of the last ordinary store
  uint16_t readers;
  uint32_t written_at;
};

// Aligned as shared memory is.
struct alignas(1024) Kilobyte {
  char bytes[1024];
};

struct Block {
  ~Block() {
    for (Thread& thread : threads) {
      if (thread.fiber) thread.fiber->release();
    }
  }

  std::span<char> saved_shared();  // while another block runs

  uint3 index;
  std::vector<Thread> threads;  // none until it starts
  std::vector<Warp> warps;
  uint32_t alive;  // a set of warps
  std::vector<Kilobyte> saved;
  std::vector<Piece> pieces;
  uint32_t clock = 0;  // counts fences and arrivals
  NamedBarrier named[16];
  std::map<uint32_t, Mbarrier> mbarriers;
  int free_registers = 0;
  Waiters register_waiters;
  bool follows_earlier_kernels;
};

// With no clusters, each has one block.
struct Cluster {
  std::vector<Block> blocks;
  int threads, arrived = 0, phase = 0;  // of its barrier
  Waiters waiters;
};

struct Grid : Launch {
  std::mt19937_64 random;
  std::span<char> code, shared, dynamic_shared;
  std::vector<std::function<void()>> tma_writes;
  jmp_buf scheduler, exit;
  std::string report;
  std::map<std::string, std::set<int>> waits;  // the warps of each
  bool leave_block = false, reporting = false, stuck = false;
  volatile sig_atomic_t timed_out = false, interrupted = false;
  unsigned steps = 0;  // checks and switches
  uint64_t nanoseconds = 0;
  int first_lane;
  bool lanes_descend;
};

// One launch runs at a time.
inline Grid* grid;
inline Cluster* cluster;
inline Block* block;
inline Block* visitor;  // the running one, while `block` is a peer that it touches
inline Thread* thread;  // null while the scheduler runs
inline const char* stack;

inline std::span<char> Block::saved_shared() {
  saved.resize(grid->shared.size() / sizeof(Kilobyte) + 1);
  return {reinterpret_cast<char*>(saved.data()), grid->shared.size()};
}

template <class F>
void for_each_bit(uint32_t set, F&& f) {
  for (; set; set &= set - 1) f(std::countr_zero(set));
}

}  // namespace vidrial::emulator
