// Ada's generation, which is also Blackwell's: Ampere's, with instructions that convert FP8.
#pragma once

#include <vidrial/arch/sm80/traits.cuh>

namespace vidrial::arch {

struct Sm89 : Sm80 {
  static constexpr int compute_capability = 89;
  static constexpr bool has_fp8_conversion = true;
};

}  // namespace vidrial::arch
