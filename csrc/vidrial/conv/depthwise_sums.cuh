// Adds up the parts of a depthwise weight's gradient and of its bias's, in a fixed order.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial::conv {

// `parts` is (part, tap or bias, channel), with the bias last.
template <class Config>
struct DepthwiseSums {
  using T = typename Config::dtype;
  static constexpr int warps = 8, threads = warps * warp_threads;
  static constexpr bool starts_early = true;
  using Shared = cuda::std::array<float[warp_threads], warps>;

  static VIDRIAL_FN void run(Shared& of_warp, Global<const float, 3> parts, Global<T, 2> d_weight,
                             Global<T, 1> d_bias) {
    const int lane = lane_index(), warp = warp_index(), taps = parts.size(1) - 1;
    const auto [channel, tap] = unravel(blockIdx.x * warp_threads + lane, parts.size(2));
    arch::wait_for_earlier_kernels();
    float total = 0;
    if (tap <= taps) {
#pragma unroll 8
      for (int i = warp; i < parts.size(0); i += warps) total += parts.matrix(i)[{tap, channel}];
    }
    of_warp[warp][lane] = total;
    __syncthreads();
    if (warp > 0) return;
    unroll<warps - 1>([&](int other) { total += of_warp[other + 1][lane]; });
    if (tap < taps) d_weight.matrix()[{channel, tap}] = T(total);
    if (tap == taps) d_bias.row()[{0, channel}] = T(total);
  }
};

}  // namespace vidrial::conv
