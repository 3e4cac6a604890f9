// All that a function printed by torch_vidrial/tracing may use.
#pragma once

#include <vidrial/pointwise/captured.cuh>
#include <vidrial/pointwise/dual.cuh>
#include <vidrial/pointwise/interval.cuh>
#include <vidrial/pointwise/math.cuh>
