// Reads a tensor through DLPack's C exchange API, which makes no Python object. These are the
// layouts of its version 1.
#pragma once

#include "arguments.h"

namespace vidrial::launcher {

struct DLTensor {
  enum : int32_t { cpu = 1, cuda = 2 };

  char* data;
  int32_t device_type, device_id, rank;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }
};

class TensorReader {
 public:
  explicit TensorReader(const py::tuple& types)
      : types(types), api(py::capsule(types[0].attr("__dlpack_c_exchange_api__"))) {
    if (api->major_version != 1) throw py::import_error("PyTorch's DLPack is not of version 1");
  }

  // False for any other type, and for a tensor with no memory, such as a sparse one or a wrapper.
  bool read(py::handle object, DLTensor& tensor) const {
    const auto is_its = [&](py::handle type) { return type.is(py::type::handle_of(object)); };
    if (!std::any_of(types.begin(), types.end(), is_its)) return false;
    if (api->view_of(object.ptr(), &tensor) != 0) return PyErr_Clear(), false;
    return tensor.data || std::count(tensor.shape, tensor.shape + tensor.rank, 0);
  }

 private:
  struct Api {
    uint32_t major_version, minor_version;
    void* unused[4];
    int (*view_of)(void* object, DLTensor* tensor);
  };

  const py::tuple types;
  const Api* const api;
};

}  // namespace vidrial::launcher
