// All the PTX. Each function in ptx/ has a twin for the CPU in vidrial/emulator/arch.h.
#pragma once

#ifndef VIDRIAL_EMULATED
#include <vidrial/arch/ptx/async_copy.cuh>
#include <vidrial/arch/ptx/atomic.cuh>
#include <vidrial/arch/ptx/math.cuh>
#include <vidrial/arch/ptx/matrix_copy.cuh>
#include <vidrial/arch/ptx/mbarrier.cuh>
#include <vidrial/arch/ptx/mma.cuh>
#include <vidrial/arch/ptx/thread.cuh>
#include <vidrial/arch/ptx/tma.cuh>
#include <vidrial/arch/ptx/vector_store.cuh>
#include <vidrial/arch/ptx/wgmma.cuh>
#endif
