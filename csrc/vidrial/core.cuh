// The whole layout core, for kernel authors.
#pragma once

#include <vidrial/core/cluster.cuh>
#include <vidrial/core/copy.cuh>
#include <vidrial/core/counter.cuh>
#include <vidrial/core/diagnostics.cuh>
#include <vidrial/core/facts.cuh>
#include <vidrial/core/gemm.cuh>
#include <vidrial/core/multicast_tma.cuh>
#include <vidrial/core/multistage.cuh>
#include <vidrial/core/output.cuh>
#include <vidrial/core/parts.cuh>
#include <vidrial/core/pipeline.cuh>
#include <vidrial/core/reduce.cuh>
#include <vidrial/core/semaphore.cuh>
#include <vidrial/core/split.cuh>
#include <vidrial/core/unaligned.cuh>
#include <vidrial/core/warp_roles.cuh>
#include <vidrial/scheduler/live.cuh>
#include <vidrial/scheduler/static.cuh>
