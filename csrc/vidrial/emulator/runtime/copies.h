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
// advance(indices) moves from one of its rows to the next.
template <class Advance>
std::vector<Copy> pieces_of(const abi::TensorMap& map, const int* at, uint32_t shared,
                            Access access, Advance&& advance) {
  require_sm90("TMA");
  count_step();
  const int64_t first = int64_t(at[0]) * map.item_bytes, end = map.sizes[0] * map.item_bytes;
  if (first % piece_bytes)
    fail("starts a TMA box at column ", at[0], ", not at a multiple of 16 bytes");
  check_alignment(shared, 128);
  const int row_bytes = map.box_cols * map.item_bytes;
  std::vector<Copy> pieces;
  int64_t indices[abi::max_rank];
  std::copy_n(at, abi::max_rank, indices);
  for (int row = 0; row < map.box_rows; ++row, advance(indices)) {
    bool inside = true;
    uint64_t line = uintptr_t(map.data);  // it may wrap around, as a RaggedTma's does
    for (int axis = 1; axis < abi::max_rank; ++axis) {
      const uint64_t index = indices[axis];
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

inline std::vector<Copy> pieces_of(const abi::TensorMap& map, const int* at, uint32_t shared,
                                   Access access) {
  return pieces_of(map, at, shared, access, [](int64_t* indices) { ++indices[1]; });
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

void tma_load_im2col(uint32_t to, const abi::TensorMap& map, const abi::Traversal& traversal,
                     const int* at, const int* tap, uint32_t done) {
  const auto& [dims, lower, upper, stride] = traversal;
  int first[abi::max_rank] = {at[0], 0, 0, 0, at[4]};
  const auto end = [&](int i) { return int64_t(map.sizes[i + 1]) + traversal.upper[i]; };
  for (int i = 0, half = 1 << (16 / dims - 1); i < dims; ++i) {
    if (std::min(lower[i], upper[i]) < -half || std::max(lower[i], upper[i]) >= half ||
        stride[i] > 8 || tap[i] < 0 || tap[i] >= 2 * half)
      fail("gives TMA's im2col mode a corner, a stride or an offset that is too large for it");
    if (at[i + 1] < lower[i] || at[i + 1] >= end(i))
      fail("traps: an im2col load starts outside its bounding box");
    first[i + 1] = at[i + 1] + tap[i];
  }
  const auto advance = [&](int64_t* indices) {
    for (int i = 0; i < traversal.dims; ++i) {
      if ((indices[i + 1] += traversal.stride[i]) - tap[i] < end(i)) return;
      indices[i + 1] = traversal.lower[i] + tap[i];
    }
    ++indices[4];
  };
  start_load(pieces_of(map, first, to, Access::read, advance), done);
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
