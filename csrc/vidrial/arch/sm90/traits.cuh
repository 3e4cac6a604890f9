// Hopper's generation.
#pragma once

#include <vidrial/arch/sm89/traits.cuh>

namespace vidrial::arch {

struct Sm90 : Sm89 {
  static constexpr int compute_capability = 90;
  static constexpr bool has_wgmma = true;
  static constexpr bool has_tma = true;
  static constexpr bool has_stmatrix = true;
  static constexpr bool has_setmaxnreg = true;
  static constexpr bool has_dependent_launch = true;
  static constexpr bool has_clusters = true;
};

}  // namespace vidrial::arch
