// To and from NVFP4, with one thread for each block of 16. Both round as reference.py does.
#pragma once

#include <vidrial/nvfp4/format.cuh>

namespace vidrial::nvfp4 {

template <class Config>
struct Blocks {
  using T = typename Config::dtype;
  static constexpr int threads = 128, vector = 16 / sizeof(T);
  template <int Run>
  using Each = RowMajorPartition<1, threads * Run, 1, threads, Run>;

  // Of a matrix with Run elements for each of a row's `blocks`.
  template <int Run, class Tensor>
  static VIDRIAL_FN auto own(const Tensor& tensor, int blocks) {
    const auto [stretch, row] = unravel(blockIdx.x, ceil_div(blocks, threads));
    return tensor.matrix().from(row, stretch * threads * Run);
  }
};

template <class Config>
struct Quantize : Blocks<Config> {
  using B = Blocks<Config>;

  static VIDRIAL_FN void run(Global<const typename B::T, 2, B::vector> weight,
                             Global<const float, 1> global_scale, Global<Byte, 2, 8> codes,
                             Global<Byte, 2> scales) {
    Fragment<typename B::T, typename B::template Each<block>> loaded;
    load(loaded, B::template own<block>(weight, scales.size(1)));
    const auto x = convert<float>(loaded);
    const float global = global_scale.row()[{0, 0}];

    float largest = 0;  // a NaN sticks
    for (const float value : x.values)
      largest = largest < fabsf(value) || value != value ? fabsf(value) : largest;
    const float wanted = largest / (6 * global);
    Fragment<Byte, typename B::template Each<1>> scale{
        __nv_cvt_float_to_fp8(wanted == 0        ? 1
                              : wanted < 0x1p-9f ? 0x1p-9f
                                                 : wanted,
                              __NV_SATFINITE, __NV_E4M3)};
    const float unit = two_scales(scale.values[0]).x * global;

    Fragment<Byte, typename B::template Each<block / 2>> packed;
    unroll<block / 2>([&](int i) {
      packed.values[i] = code(x.values[2 * i] / unit) | code(x.values[2 * i + 1] / unit) << 4;
    });
    store(B::template own<1>(scales, scales.size(1)), scale);
    store(B::template own<block / 2>(codes, scales.size(1)), packed);
  }

  // The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even code.
  static VIDRIAL_FN int code(float x) {
    const float y = fabsf(x);
    return (y > .25f) + (y >= .75f) + (y > 1.25f) + (y >= 1.75f) + (y > 2.5f) + (y >= 3.5f) +
           (y > 5.f) + 8 * (x < 0);
  }
};

template <class Config>
struct Dequantize : Blocks<Config> {
  using B = Blocks<Config>;

  static VIDRIAL_FN void run(Global<const Byte, 2, 8> codes, Global<const Byte, 2> scales,
                             Global<const float, 1> global_scale,
                             Global<typename B::T, 2, B::vector> weight) {
    Fragment<Byte, typename B::template Each<block / 2>> packed;
    Fragment<Byte, typename B::template Each<1>> scale;
    load(packed, B::template own<block / 2>(codes, scales.size(1)));
    load(scale, B::template own<1>(scales, scales.size(1)));
    const float unit = two_scales(scale.values[0]).x * global_scale.row()[{0, 0}];

    Fragment<float, typename B::template Each<block>> x;
    unroll<block>([&](int i) {
      const float code =
          arch::unpack<float16>(neighbouring_codes<float16>(packed.values[i / 2]), i % 2);
      x.values[i] = code * code_unit<float16> * unit;
    });
    store(B::template own<block>(weight, scales.size(1)), convert<typename B::T>(x));
  }
};

}  // namespace vidrial::nvfp4
