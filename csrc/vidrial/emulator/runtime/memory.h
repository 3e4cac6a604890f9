// Which memory a thread may touch, and when.
#pragma once

#include <algorithm>

#include "threads.h"

namespace vidrial::emulator {

enum class Access { read, write };

inline const char* verb(Access access) { return access == Access::read ? "reads" : "writes"; }

inline bool holds(const Tensor& tensor, const void* at, size_t bytes) {
  size_t offset = uintptr_t(at) - uintptr_t(tensor.data);
  if (offset >= tensor.span) return false;
  for (size_t dim = 0; dim < tensor.rank; ++dim) {
    if (offset / tensor.strides[dim] >= tensor.sizes[dim]) return false;
    offset %= tensor.strides[dim];
  }
  return offset + bytes <= tensor.run;
}

[[noreturn, gnu::cold]] inline void out_of_bounds(const void* at, size_t bytes, Access access) {
  std::string place = text("at address ", at, ", far from every tensor");
  intptr_t nearest = 1 << 28;
  const auto consider = [&](const char* name, const char* data, intptr_t span) {
    const intptr_t offset = intptr_t(at) - intptr_t(data);
    const intptr_t distance = std::max({-offset, offset - span, intptr_t(0)});
    if (distance >= nearest) return;
    nearest = distance;
    if (offset < 0) place = text(distance, " bytes before the start of ", name);
    else if (offset >= span) place = text(distance, " bytes past the end of ", name);
    else place = text("beside the elements, at byte ", offset, ", of ", name);
  };
  for (const Tensor& x : std::span(grid->tensors, grid->tensor_count))
    consider(x.name, x.data, x.span);
  if (grid->shared.size()) consider("shared memory", grid->shared.data(), grid->shared.size());
  fail("is out of bounds: it ", verb(access), " ", bytes, " bytes, ", place);
}

inline void check_alignment(uintptr_t address, size_t alignment) {
  if (address & (alignment - 1)) {
    fail("is misaligned: it needs a multiple of ", alignment, " bytes, and is ",
         address % alignment, " past one");
  }
}

inline void check_global(const void* at, size_t bytes, Access access) {
  const Tensor* input = nullptr;
  for (const Tensor& tensor : std::span(grid->tensors, grid->tensor_count)) {
    if (!holds(tensor, at, bytes)) continue;
    if (!block->follows_earlier_kernels) {
      fail(verb(access), " ", tensor.name,
           " before arch::wait_for_earlier_kernels, yet starts early");
    }
    if (access == Access::read || tensor.writable) return;
    input = &tensor;
  }
  if (input) fail("writes ", input->name, ", which is const");
  out_of_bounds(at, bytes, access);
}

// Calls f(piece, the set of its words) for these bytes of shared memory, which no copy may be
// filling. To be written, they must not have a reader in flight either.
template <class F>
void use_shared(uint32_t offset, size_t bytes, Access access, F&& f) {
  if (offset + bytes > grid->shared.size()) {
    fail("is out of bounds: it ", verb(access), " ", bytes, " bytes at ", shared_name(offset),
         ", and shared memory has ", grid->shared.size());
  }
  for (const uint32_t end = offset + bytes; offset < end;) {
    const uint32_t next = std::min(end, (offset / piece_bytes + 1) * piece_bytes);
    const int words = (2 << (next - 1) % piece_bytes / 4) - (1 << offset % piece_bytes / 4);
    Piece& piece = block->pieces[offset / piece_bytes];
    if (piece.loading & words) {
      fail(verb(access), " ", shared_name(offset), " while an asynchronous copy is filling it");
    }
    if (access == Access::write && piece.readers) {
      fail("writes ", shared_name(offset), " while a WGMMA or a TMA store is reading it");
    }
    f(piece, words);
    offset = next;
  }
}

// For an ordinary load or store.
inline char* check_shared(uint32_t offset, size_t bytes, Access access) {
  use_shared(offset, bytes, access, [&](Piece& piece, int) {
    if (access == Access::read) return;
    piece.writer = thread->warp->index, piece.written_at = block->clock + 1;
  });
  return grid->shared.data() + offset;
}

inline void begin_async_write(uint32_t offset, size_t bytes) {
  use_shared(offset, bytes, Access::write,
             [](Piece& piece, int words) { piece.loading |= words, piece.written_at = 0; });
}

// For at most one piece.
inline char* end_async_write(uint32_t offset, size_t bytes) {
  block->pieces[offset / piece_bytes].loading &=
      ~(((1 << bytes / 4) - 1) << offset % piece_bytes / 4);
  return grid->shared.data() + offset;
}

// WGMMA and TMA read whole pieces, and see ordinary stores only after a fence.
inline const char* begin_async_read(uint32_t offset) {
  use_shared(offset, piece_bytes, Access::read, [&](Piece& piece, int) {
    if (piece.written_at > block->warps[piece.writer].fenced_at) {
      fail("gives WGMMA or TMA ", shared_name(offset), ", which warp ", int(piece.writer),
           " wrote with no arch::fence_shared_for_async since");
    }
    ++piece.readers;
  });
  return grid->shared.data() + offset;
}

inline void end_async_read(uint32_t offset) { --block->pieces[offset / piece_bytes].readers; }

inline uint32_t swizzled(uint32_t offset, int swizzle_bytes) {
  return offset ^ (offset >> 3 & (swizzle_bytes - piece_bytes));
}

// It also covers what other warps wrote before they last came to a barrier.
void fence_proxy() {
  for (Warp& warp : block->warps) warp.fenced_at = std::max(warp.fenced_at, warp.arrived_at);
  thread->warp->fenced_at = ++block->clock;
}

void wait_for_earlier_kernels() { block->follows_earlier_kernels = true; }

uint32_t shared_offset(const void* pointer) {
  return uintptr_t(pointer) - uintptr_t(grid->shared.data());
}

void* shared_pointer(uint32_t offset) { return grid->shared.data() + offset; }

}  // namespace vidrial::emulator
