// What a differentiable pointwise function returns. The compiler drops what a kernel ignores.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

struct Dual {
  float value, derivative;
};

namespace pointwise {

// With the derivatives by the values that it has loaded from captured tensors.
template <int Count>
struct WithPartials : Dual {
  cuda::std::array<float, Count> partials;
};

}  // namespace pointwise
}  // namespace vidrial
