// The other projects' headers that kernels include. They take most of a compile, so they are
// precompiled.
#include <cuda_runtime_api.h>

// As always_inline, it would keep a debug build from having a frame for each function.
#undef __forceinline__
#define __forceinline__ inline

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cuda/std/array>
#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
#include <cute/container/tuple.hpp>
#include <cute/layout.hpp>
#include <cute/swizzle.hpp>
