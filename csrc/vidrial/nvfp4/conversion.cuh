// To and from NVFP4, for a batch of matrices. Both round as reference.py does.
#pragma once

#include <vidrial/nvfp4/format.cuh>

namespace vidrial::nvfp4 {

// A thread block converts Rows x 256 elements of one matrix.
template <int Rows>
struct Patch {
  static constexpr int cols = 256;
  int matrix, row, first_block;

  template <class Scales>
  VIDRIAL_FN explicit Patch(const Scales& scales) {
    const auto [across, rest] = unravel(blockIdx.x, ceil_div(scales.size(2), cols / block));
    const auto [down, index] = unravel(rest, ceil_div(scales.size(1), Rows));
    matrix = index, row = down * Rows, first_block = across * (cols / block);
  }

  // Of a tensor with Run elements for each block of 16.
  template <int Run, class Tensor>
  VIDRIAL_FN auto of(const Tensor& tensor) const {
    return tensor.matrix(matrix).from(row, first_block * Run);
  }
};

// With one thread for each block of 16.
template <class Config>
struct Quantize {
  using T = typename Config::dtype;
  static constexpr int rows = 8, threads = 128;
  template <int Run>
  using Each = RowMajorPartition<rows, 16 * Run, rows, 16, Run>;

  static VIDRIAL_FN void run(Global<const T, 3, 16 / sizeof(T)> weight,
                             Global<const float, 1> global_scale, Global<Byte, 3, 8> codes,
                             Global<Byte, 3> scales) {
    const Patch<rows> own(scales);
    Fragment<T, Each<block>> loaded;
    load(loaded, own.template of<block>(weight));
    const auto x = convert<float>(loaded);
    const float global = global_scale.row()[{0, own.matrix}];

    float largest = 0;  // a NaN sticks
    for (const float value : x.values)
      largest = largest < fabsf(value) || value != value ? fabsf(value) : largest;
    const float wanted = largest / (6 * global);
    Fragment<Byte, Each<1>> scale{__nv_cvt_float_to_fp8(wanted == 0        ? 1
                                                        : wanted < 0x1p-9f ? 0x1p-9f
                                                                           : wanted,
                                                        __NV_SATFINITE, __NV_E4M3)};
    const float unit = two_scales(scale.values[0]).x * global;

    Fragment<Byte, Each<block / 2>> packed;
    unroll<block / 2>([&](int i) {
      packed.values[i] = code(x.values[2 * i] / unit) | code(x.values[2 * i + 1] / unit) << 4;
    });
    store(own.template of<1>(scales), scale);
    store(own.template of<block / 2>(codes), packed);
  }

  // The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even code.
  static VIDRIAL_FN int code(float x) {
    const float y = fabsf(x);
    return (y > .25f) + (y >= .75f) + (y > 1.25f) + (y >= 1.75f) + (y > 2.5f) + (y >= 3.5f) +
           (y > 5.f) + 8 * (x < 0);
  }
};

// Two threads share a block, so that a warp's stores are contiguous. With no global scale the
// result is exact.
template <class Config>
struct Dequantize {
  using T = typename Config::dtype;
  static constexpr int rows = 32, threads = 256, slots = rows * warp_threads / threads;
  static constexpr bool starts_early = true;
  template <int Run>
  using Each = RowMajorPartition<rows, warp_threads * Run, rows / slots, warp_threads, Run>;

  static VIDRIAL_FN void run(Global<const Byte, 3, 4> codes, Global<const Byte, 3> scales,
                             Global<const float, 1> global_scale,
                             Global<T, 3, 16 / sizeof(T)> weight) {
    const Patch<rows> own(scales);
    arch::wait_for_earlier_kernels();
    Fragment<Byte, Each<4>> packed;
    load(packed, own.template of<block / 2>(codes));
    const auto scale = load_rows<Each<4>>(own.template of<1>(scales).from(0, lane_index() / 2));
    const float global = global_scale ? global_scale.row()[{0, own.matrix}] : 1;

    Fragment<float, Each<8>> x;
    unroll<slots>([&](int slot) {
      const float unit = two_scales(scale.values[slot]).x * global;
      unroll<8>([&](int i) {
        const uint32_t pair = codes_four_apart<float16>(packed.words()[slot], i % 4);
        x.values[8 * slot + i] = arch::unpack<float16>(pair, i / 4) * code_unit<float16> * unit;
      });
    });
    store(own.template of<block>(weight), convert<T>(x));
  }
};

}  // namespace vidrial::nvfp4
