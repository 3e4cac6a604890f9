// The number types, and where a thread is in its block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vidrial/abi.h>

#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cuda/std/type_traits>

#define VIDRIAL_FN __device__ __forceinline__

// For a lambda around a main loop. A user's function can make it too large for the compiler to
// inline unasked, and a call serialises WGMMA. Other kernels keep the code that they were tuned
// with.
#ifdef VIDRIAL_USER_FUNCTION
#define VIDRIAL_INLINED __attribute__((always_inline))
#else
#define VIDRIAL_INLINED
#endif

namespace vidrial {

using cuda::std::int64_t;
using cuda::std::int8_t;
using cuda::std::uint32_t;
using cuda::std::uint64_t;

using bfloat16 = __nv_bfloat16;
using float16 = __half;
// PyTorch's float8_e4m3fn, which ends at 448 and has no infinity. `convert` makes and reads it.
enum class float8_e4m3 : unsigned char {};

template <class T>
inline constexpr bool is_half =
    cuda::std::is_same_v<T, bfloat16> || cuda::std::is_same_v<T, float16>;

template <class T>
inline constexpr bool is_fp8 = cuda::std::is_same_v<T, float8_e4m3>;

inline constexpr float largest_e4m3 = 448;
inline constexpr float infinity = cuda::std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = cuda::std::numeric_limits<float>::quiet_NaN();

namespace arch {
struct Sm90;
}

// A kernel's source names its generation's traits `Arch`. Our own code asks those for a capability.
inline constexpr bool hopper = cuda::std::is_same_v<Arch, arch::Sm90>;

inline constexpr int warp_threads = 32;
inline constexpr int warpgroup_threads = 128;

// Lane 0's value. The compiler then knows that a branch on it cannot split the warp.
VIDRIAL_FN int uniform(int value) { return __shfl_sync(~0u, value, 0); }
VIDRIAL_FN bool any_lane(bool condition) { return __any_sync(~0u, condition); }
VIDRIAL_FN uint32_t lanes_where(bool condition) { return __ballot_sync(~0u, condition); }

VIDRIAL_FN int lane_index() { return threadIdx.x % warp_threads; }
VIDRIAL_FN int warp_index() { return uniform(threadIdx.x / warp_threads); }
VIDRIAL_FN int warpgroup_index() { return uniform(threadIdx.x / warpgroup_threads); }

namespace arch {

VIDRIAL_FN uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The launcher pads every map to the largest rank, so one form of each instruction serves all.
using TmaCoordinates = int[abi::max_rank];

enum class Reuse { likely, never };

}  // namespace arch
}  // namespace vidrial
