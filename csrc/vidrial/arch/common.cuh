// The PTX that has one form. A kernel's source includes its generation's instructions.cuh ahead of
// all else, which adds the rest. Each function has a twin for the CPU in host/instructions.h.
#pragma once

#include <vidrial/arch/bits.cuh>
#include <vidrial/arch/sm80/async_copy.cuh>
#include <vidrial/arch/sm80/atomic.cuh>
#include <vidrial/arch/sm80/fp8.cuh>
#include <vidrial/arch/sm80/math.cuh>
#include <vidrial/arch/sm80/matrix_copy.cuh>
#include <vidrial/arch/sm80/mma.cuh>
#include <vidrial/arch/sm80/vector_store.cuh>
// These may be called only where `Arch` has them.
#include <vidrial/arch/sm90/cluster.cuh>
#include <vidrial/arch/sm90/tma.cuh>
#include <vidrial/arch/sm90/warp.cuh>
#include <vidrial/arch/sm90/wgmma.cuh>
