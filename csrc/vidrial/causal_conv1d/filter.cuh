// One channel's weights, bias and activation.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial::causal_conv1d {

template <class Config>
struct Filter {
  static constexpr int width = Config::width;
  using Weight = Global<const typename Config::weight_dtype, 2>;
  using Bias = Global<const typename Config::weight_dtype, 1>;
  float taps[width], bias;  // taps[k] multiplies the token k places back

  static VIDRIAL_FN Filter of(int channel, const Weight& weight, const Bias& bias) {
    Filter filter;
    unroll<width>([&](int k) { filter.taps[k] = weight.matrix()[{channel, width - 1 - k}]; });
    filter.bias = bias ? float(bias.row()[{0, channel}]) : 0;
    return filter;
  }

  // Of back(0), ..., back(reach - 1). The others are skipped, since 0 x NaN is NaN.
  VIDRIAL_FN float sum(auto&& back, unsigned reach = width) const {
    float total = bias;
    unroll<width>([&](int k) { total = k < reach ? fmaf(taps[k], back(k), total) : total; });
    return total;
  }

  static VIDRIAL_FN float activate(float x) { return Config::silu ? x * sigmoid(x) : x; }

  static VIDRIAL_FN float derivative(float x) {
    const float gate = sigmoid(x);
    return Config::silu ? fmaf(x, fmaf(-gate, gate, gate), gate) : 1;
  }

 private:
  static VIDRIAL_FN float sigmoid(float x) {
    return arch::approximate_reciprocal(1 + fast_exp2(-1.44269504f * x));
  }
};

}  // namespace vidrial::causal_conv1d
