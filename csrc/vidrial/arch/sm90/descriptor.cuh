// How WGMMA finds an operand in shared memory.
#pragma once

#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

// The address has the low bits, so adding bytes / 16 moves it.
struct MatrixDescriptor {
  uint32_t low, high;

  VIDRIAL_FN MatrixDescriptor(uint32_t address, int leading_bytes, int stride_bytes,
                              int swizzle_bytes)
      : low((address & 0x3ffff) / 16 | leading_bytes / 16 << 16),
        high(stride_bytes / 16 | (swizzle_bytes == 128  ? 1u
                                  : swizzle_bytes == 64 ? 2u
                                                        : 3u)
                                     << 30) {}

  VIDRIAL_FN uint64_t at(int byte_offset) const { return join_words(low + byte_offset / 16, high); }
};

}  // namespace vidrial::arch
