// cp.async and TMA. A copy is checked when it starts, and moves its bytes when it is waited for.
#pragma once

#include <cstring>
#include <utility>

#include "barriers.h"

namespace vidrial::emulator {

inline void land(const Copy& copy) {
  char* to = end_async_write(copy.to, copy.size);
  std::memset(to, 0, copy.size);
  if (copy.bytes) std::memcpy(to, copy.from, copy.bytes);
}

// Up to a count of all that the thread has ever started.
inline void land_copies(Thread& owner, size_t count) {
  if (count <= owner.copies_done) return;
  const auto end = owner.copies.begin() + (count - owner.copies_done);
  std::for_each(owner.copies.begin(), end, land);
  owner.copies.erase(owner.copies.begin(), end), owner.copies_done = count;
}

inline size_t copies_started() { return thread->copies_done + thread->copies.size(); }

void copy_async(uint32_t to, const void* from, int size, int bytes) {
  count_step();
  if (bytes < 0 || bytes > size) fail("asks cp.async for ", bytes, " bytes of ", size);
  if (bytes) check_global(from, bytes, Access::read), check_alignment(uintptr_t(from), size);
  check_alignment(to, size), begin_async_write(to, size);
  thread->copies.push_back({to, from, size, bytes});
}

void hold_for_copies(uint32_t at) {
  Mbarrier& barrier = mbarrier_at(at);
  change(barrier, 1, 0);
  add_copy(barrier, [&barrier, owner = thread, count = copies_started()] {
    land_copies(*owner, count), change(barrier, -1, 0);
  });
}

void wait_for_copies() {
  if (thread->copies.size()) stall();
  land_copies(*thread, copies_started());
}

void commit_copies() { thread->copy_groups.push_back(copies_started()); }

void wait_for_copy_groups(int pending) {
  auto& groups = thread->copy_groups;
  if (std::ssize(groups) <= pending) return;
  stall();
  land_copies(*thread, groups.rbegin()[pending]);
  groups.erase(groups.begin(), groups.end() - pending);
}

// The pieces of the box at `at`. Each has only those bytes that lie inside the map.
inline std::vector<Copy> pieces_of(const abi::TensorMap& map, const int* at, uint32_t shared,
                                   Access access) {
  require_sm90("TMA");
  count_step();
  const int64_t first = int64_t(at[0]) * map.item_bytes, end = map.sizes[0] * map.item_bytes;
  if (first % piece_bytes)
    fail("starts a TMA box at column ", at[0], ", not at a multiple of 16 bytes");
  check_alignment(shared, 128);
  const int row_bytes = map.box_cols * map.item_bytes;
  std::vector<Copy> pieces;
  for (int row = 0; row < map.box_rows; ++row) {
    bool inside = true;
    uint64_t line = uintptr_t(map.data);  // it may wrap around, as a RaggedTma's does
    for (int axis = 1; axis < abi::max_rank; ++axis) {
      const uint64_t index = int64_t(at[axis]) + (axis == 1 ? row : 0);
      inside &= index < map.sizes[axis], line += index * map.strides[axis];
    }
    for (int64_t byte = first; byte < first + row_bytes;
         byte += piece_bytes, shared += piece_bytes) {
      const int bytes = inside && byte >= 0 ? std::clamp<int64_t>(end - byte, 0, piece_bytes) : 0;
      const void* global = reinterpret_cast<void*>(line + byte);
      if (bytes) check_global(global, bytes, access);
      pieces.push_back({swizzled(shared, map.swizzle_bytes), global, piece_bytes, bytes});
    }
  }
  return pieces;
}

inline void start_load(std::vector<Copy> pieces, uint32_t done) {
  for (const Copy& piece : pieces) begin_async_write(piece.to, piece_bytes);
  Mbarrier& barrier = mbarrier_at(done);
  add_copy(barrier, [&barrier, pieces = std::move(pieces)] {
    std::ranges::for_each(pieces, land);
    change(barrier, 0, -int(pieces.size()) * piece_bytes);
  });
}

void tma_load(uint32_t to, const abi::TensorMap& map, const int* at, uint32_t done) {
  start_load(pieces_of(map, at, to, Access::read), done);
}

inline void add_floats(void* to, const char* from, int bytes) {
  float addends[piece_bytes / sizeof(float)];
  std::memcpy(addends, from, bytes);
  for (size_t i = 0; i < bytes / sizeof(float); ++i) static_cast<float*>(to)[i] += addends[i];
}

// The write comes when it is waited for, or else when the grid ends.
void tma_store(const abi::TensorMap& map, const int* at, uint32_t from, bool adds) {
  if (*std::min_element(at, at + abi::max_rank) < 0)
    fail("traps: a TMA store has a negative index");
  std::vector<Copy> pieces = pieces_of(map, at, from, Access::write);
  std::string values;
  for (const Copy& piece : pieces) values.append(begin_async_read(piece.to), piece_bytes);
  thread->store_writes.push_back([pieces, values, adds] {
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (!pieces[i].bytes) continue;
      void* const to = const_cast<void*>(pieces[i].from);
      if (adds) add_floats(to, &values[i * piece_bytes], pieces[i].bytes);
      else std::memcpy(to, &values[i * piece_bytes], pieces[i].bytes);
    }
  });
  for (const Copy& piece : pieces) thread->store_reads.push_back(piece.to);
}

void tma_commit_stores() {
  thread->committed_reads = thread->store_reads.size();
  thread->committed_writes = thread->store_writes.size();
}

void tma_wait_for_store_reads() {
  if (!thread->committed_reads) return;
  stall();
  auto& reads = thread->store_reads;
  const auto end = reads.begin() + std::exchange(thread->committed_reads, 0);
  std::for_each(reads.begin(), end, end_async_read);
  reads.erase(reads.begin(), end);
}

void tma_wait_for_stores() {
  tma_wait_for_store_reads();
  auto& writes = thread->store_writes;
  const auto end = writes.begin() + std::exchange(thread->committed_writes, 0);
  std::for_each(writes.begin(), end, [](const auto& write) { write(); });
  writes.erase(writes.begin(), end);
}

}  // namespace vidrial::emulator
