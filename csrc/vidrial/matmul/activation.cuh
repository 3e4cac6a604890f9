// The activations of a gated product, in the order of reference.ACTIVATIONS.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

enum Activation { silu, gelu, gelu_tanh };

// Each is x times a weight that rises from 0 to 1.
template <int Kind>
struct Activated {
  float value, slope;

  VIDRIAL_FN explicit Activated(float x) {
    constexpr float log2_e = 1.44269504f;
    float weight, density;
    if constexpr (Kind == gelu) {
      weight = 0.5f + 0.5f * erff(0.70710678f * x);
      density = 0.39894228f * fast_exp2(-0.5f * log2_e * x * x);
    } else {
      // (1 + tanh(y)) / 2 is the logistic function of 2 y.
      constexpr float linear = Kind == silu ? 1 : 1.59576912f, cubic = linear * 0.044715f;
      const float square = Kind == silu ? 0 : fminf(cubic * x * x, 1e4f);  // never 0 times inf
      weight = arch::approximate_reciprocal(1 + fast_exp2(-log2_e * (linear + square) * x));
      density = weight * (1 - weight) * (linear + 3 * square);
    }
    value = x * weight, slope = weight + x * density;
  }
};

}  // namespace vidrial::matmul
