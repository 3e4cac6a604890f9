// Ampere's generation, from which the others derive: mma.sync and cp.async.
#pragma once

namespace vidrial::arch {

// Code asks `Arch` for one of these, and never which generation it is. A later one derives from an
// earlier, and says what differs. torch_vidrial/jit/generations.py repeats what configs ask for.
struct Sm80 {
  static constexpr int compute_capability = 80;  // of the newest instructions that it uses

  // A warpgroup's product has so many rows, and takes so many elements of K at a time.
  static constexpr int mma_rows = 64;
  template <class T>
  static constexpr int mma_depth = 32 / sizeof(T);

  static constexpr bool has_wgmma = false;  // asynchronous products, straight from shared memory
  static constexpr bool has_tma = false;    // one thread copies a tile, and barriers count bytes
  static constexpr bool has_stmatrix = false;
  static constexpr bool has_fp8_conversion = false;
  static constexpr bool has_setmaxnreg = false;        // warpgroups can trade registers
  static constexpr bool has_dependent_launch = false;  // for a kernel that `starts_early`
  static constexpr bool has_clusters = false;          // with multicast, and distributed memory
};

}  // namespace vidrial::arch
