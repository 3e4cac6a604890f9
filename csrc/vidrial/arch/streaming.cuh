// Loads and stores of memory that is used once, and should be the first to leave the caches.
#pragma once

#include <cuda/std/type_traits>
#include <vidrial/arch/types.cuh>

namespace vidrial::arch {

template <int Count>
using Floats = cuda::std::conditional_t<Count == 4, float4, float>;

template <int Count>
VIDRIAL_FN void load_streaming(float (&to)[Count], const float* from) {
  const auto loaded = __ldcs(reinterpret_cast<const Floats<Count>*>(from));
  static_assert(sizeof(loaded) == sizeof(to));
  memcpy(to, &loaded, sizeof(to));
}

template <int Count>
VIDRIAL_FN void store_streaming(float* to, const float (&from)[Count]) {
  Floats<Count> stored;
  static_assert(sizeof(stored) == sizeof(from));
  memcpy(&stored, from, sizeof(from));
  __stcs(reinterpret_cast<Floats<Count>*>(to), stored);
}

}  // namespace vidrial::arch
