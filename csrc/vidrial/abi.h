// The bytes that the launcher writes and a kernel reads. Both sides compile this file.
#pragma once

namespace vidrial::abi {

inline constexpr int max_rank = 5;

struct Tensor {
  void* data;  // null for an argument that is None
  int shape[max_rank];
  long long stride[max_rank];  // in elements
};

struct alignas(64) TmaTensor {
  unsigned char map[128];  // a CUtensorMap
  int shape[max_rank];
};

}  // namespace vidrial::abi
