// The bytes that the launcher writes and a kernel reads. Both sides compile this file.
#pragma once

namespace vidrial::abi {

inline constexpr int max_rank = 5;

struct Tensor {
  void* data;  // null for an argument that is None
  int shape[max_rank];
  int item_bytes;
  long long stride[max_rank];  // in elements
};

// That of a CUtensorMap, and so of the arguments that hold one.
inline constexpr int map_alignment = 128;

struct alignas(map_alignment) TmaTensor {
  unsigned char map[128];  // a CUtensorMap
  Tensor tensor;
};

// What a CUtensorMap encodes, from the innermost dimension outwards. The emulator reads it as it
// is.
struct TensorMap {
  void* data;
  unsigned long long sizes[max_rank], strides[max_rank];  // strides in bytes
  int item_bytes, box_cols, box_rows, swizzle_bytes;
};

static_assert(sizeof(TensorMap) <= sizeof(TmaTensor::map));

// Where a convolution's window lies in a (N, D, H, W, C) tensor, for W, H and D in that order. Its
// first element goes by `stride` from `lower`, as far as the last index plus `upper`.
struct Traversal {
  int dims;  // those past so many have size 1. A map of fewer takes larger corners and offsets.
  int lower[3], upper[3], stride[3];
};

// That of an im2col map is made of the integer arguments that follow its TmaTensor.
inline constexpr int traversal_offset = sizeof(TmaTensor);

// The map of a RaggedTma has four dimensions: the columns, the rows of one box, and two that add
// the low and the high bits of a 64-bit byte offset to the address.
inline constexpr int ragged_low_shift = 4, ragged_high_shift = 34, ragged_bits = 30;

}  // namespace vidrial::abi
