// The whole layout core, for kernel authors.
#pragma once

#include <vidrial/core/copy.cuh>
#include <vidrial/core/counter.cuh>
#include <vidrial/core/facts.cuh>
#include <vidrial/core/gemm.cuh>
#include <vidrial/core/live_schedule.cuh>
#include <vidrial/core/lockstep.cuh>
#include <vidrial/core/output.cuh>
#include <vidrial/core/parts.cuh>
#include <vidrial/core/pipeline.cuh>
#include <vidrial/core/reduce.cuh>
#include <vidrial/core/roles.cuh>
#include <vidrial/core/schedule.cuh>
