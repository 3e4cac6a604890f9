// Ada's forms are Ampere's. What differs follows from its traits.
#pragma once

#include <vidrial/arch/sm80/instructions.cuh>
