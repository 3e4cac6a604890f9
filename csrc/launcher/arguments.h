// Checks Python arguments against a kernel's parameters, and writes them as the kernel reads them.
// Tensors are read through their Python methods, so no torch header or library is involved.
#pragma once

#include <pybind11/pybind11.h>
#include <vidrial/abi.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "driver.h"

namespace vidrial::launcher {

namespace py = pybind11;

enum class Kind { global, integers, tma, ragged_tma, im2col, tiled, integer, real, boolean };

struct Parameter {
  std::string label;  // for error messages
  Kind kind;
  int offset;
  py::object dtype;
  py::object narrow_dtype;  // the one with half the bytes that `integers` also take
  int item_bytes, rank, vector, box_rows, box_cols, swizzle_bytes;

  bool has_map() const {
    return kind == Kind::tma || kind == Kind::ragged_tma || kind == Kind::im2col;
  }
  bool is_tiled() const { return kind == Kind::tiled || has_map(); }
  bool is_tensor() const { return kind == Kind::global || kind == Kind::integers || is_tiled(); }
  int tensor_offset() const { return offset + (is_tiled() ? offsetof(abi::TmaTensor, tensor) : 0); }
};

struct TensorNames {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }
  py::handle data_ptr = intern("data_ptr"), dtype = intern("dtype"), shape = intern("shape"),
             stride = intern("stride"), get_device = intern("get_device"),
             is_cpu = intern("is_cpu"), is_neg = intern("is_neg"),
             requires_grad = intern("requires_grad");

  static const TensorNames& get() {
    static const TensorNames names;
    return names;
  }
};

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline std::string text_of(py::handle object) { return py::str(object); }

inline void set_dim(const Parameter& parameter, abi::Tensor& raw, int dim, int64_t size,
                    int64_t stride) {
  if (size > INT_MAX) throw py::value_error(parameter.label + " has a size of 2^31 or more");
  raw.shape[dim] = size;
  raw.stride[dim] = size == 1 ? 0 : stride;  // which PyTorch leaves arbitrary for a size of 1
}

inline abi::Tensor read_tensor(const Parameter& parameter, py::handle tensor, int device) {
  const TensorNames& names = TensorNames::get();
  abi::Tensor raw{};
  if (tensor.is_none() && !parameter.is_tiled()) return raw;

  const py::object dtype = py::getattr(tensor, names.dtype, py::none());
  const bool narrow = parameter.kind == Kind::integers && dtype.is(parameter.narrow_dtype);
  raw.item_bytes = parameter.item_bytes / (narrow ? 2 : 1);
  if (!narrow && !dtype.is(parameter.dtype)) {
    throw py::type_error(parameter.label + " must be a tensor of " + text_of(parameter.dtype) +
                         ", not " + text_of(dtype.is_none() ? py::type::of(tensor) : dtype));
  }
  if (call_method(tensor, names.get_device).cast<int>() != device ||
      (device < 0 && !py::getattr(tensor, names.is_cpu).cast<bool>())) {
    const std::string place = device < 0 ? "the CPU" : "cuda:" + std::to_string(device);
    throw py::value_error(parameter.label + " must be on " + place + ", not on " +
                          text_of(tensor.attr("device")));
  }
  const py::tuple shape = py::getattr(tensor, names.shape);
  const py::tuple stride = call_method(tensor, names.stride);
  if (int(shape.size()) != parameter.rank) {
    throw py::value_error(parameter.label + " must have " + std::to_string(parameter.rank) +
                          " dimensions, but its shape is " + text_of(shape));
  }
  raw.data = reinterpret_cast<void*>(call_method(tensor, names.data_ptr).cast<uintptr_t>());
  for (int dim = 0; dim < parameter.rank; ++dim)
    set_dim(parameter, raw, dim, shape[dim].cast<int64_t>(), stride[dim].cast<int64_t>());
  return raw;
}

// Whether the last dimension is contiguous, and every row starts on a multiple of `bytes`.
inline bool rows_are_aligned(const Parameter& parameter, const abi::Tensor& raw, int bytes) {
  const int last = parameter.rank - 1;
  bool aligned = reinterpret_cast<uintptr_t>(raw.data) % bytes == 0;
  for (int dim = 0; dim < last; ++dim)
    aligned &= raw.stride[dim] * parameter.item_bytes % bytes == 0;
  return aligned && (raw.shape[last] <= 1 || raw.stride[last] == 1);
}

// Whether the kernel can use the tensor where it lies. If not, an aligned copy will do.
inline bool fits(const Parameter& parameter, const abi::Tensor& raw) {
  const bool empty = std::count(raw.shape, raw.shape + parameter.rank, 0) > 0;
  if (parameter.is_tiled()) {
    if (empty) throw py::value_error(parameter.label + " is empty: TMA needs data");
    return rows_are_aligned(parameter, raw, 16);
  }
  if (parameter.vector == 1 || empty) return true;
  if (raw.shape[parameter.rank - 1] % parameter.vector != 0) {
    throw py::value_error(parameter.label + " must have a last size that is a multiple of " +
                          std::to_string(parameter.vector) + ", not " +
                          std::to_string(raw.shape[parameter.rank - 1]));
  }
  return rows_are_aligned(parameter, raw, parameter.vector * parameter.item_bytes);
}

inline bool write_tensor(const Parameter& parameter, const abi::Tensor& raw, unsigned char* bytes) {
  std::memcpy(bytes + parameter.tensor_offset(), &raw, sizeof(raw));
  return fits(parameter, raw);
}

inline abi::TensorMap map_of(const Parameter& parameter, const abi::Tensor& raw) {
  abi::TensorMap map{.data = raw.data,
                     .item_bytes = parameter.item_bytes,
                     .box_cols = parameter.box_cols,
                     .box_rows = parameter.box_rows,
                     .swizzle_bytes = parameter.swizzle_bytes};
  auto &sizes = map.sizes, &strides = map.strides;
  for (int axis = 0; axis < abi::max_rank; ++axis) {
    const int dim = parameter.rank - 1 - axis;
    sizes[axis] = dim >= 0 ? raw.shape[dim] : 1;
    strides[axis] = dim >= 0 ? raw.stride[dim] * parameter.item_bytes : 0;
  }
  if (parameter.kind == Kind::ragged_tma) {
    sizes[1] = parameter.box_rows, sizes[2] = sizes[3] = 1ull << abi::ragged_bits, sizes[4] = 1;
    strides[2] = 1ull << abi::ragged_low_shift, strides[3] = 1ull << abi::ragged_high_shift;
    strides[4] = 0;
  }
  return map;
}

inline abi::Traversal traversal_of(const Parameter& parameter, const unsigned char* bytes) {
  abi::Traversal traversal{};
  if (parameter.kind == Kind::im2col)
    std::memcpy(&traversal, bytes + parameter.offset + abi::traversal_offset, sizeof(traversal));
  return traversal;
}

inline void encode_map(const Parameter& parameter, abi::TmaTensor& tma,
                       const abi::Traversal& traversal) {
  const abi::TensorMap map = map_of(parameter, tma.tensor);
  cuuint64_t sizes[abi::max_rank], strides[abi::max_rank];
  std::ranges::copy(map.sizes, sizes), std::ranges::copy(map.strides, strides);
  const cuuint32_t box[abi::max_rank] = {cuuint32_t(map.box_cols), cuuint32_t(map.box_rows), 1, 1,
                                         1};
  cuuint32_t steps[abi::max_rank] = {1, 1, 1, 1, 1};

  // Copies only move bits, so any type of the right width will do. Sums are of float32.
  const CUtensorMapDataType type = parameter.item_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : parameter.item_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : parameter.item_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                               : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const CUtensorMapSwizzle swizzle = parameter.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : parameter.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : parameter.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                                     : CU_TENSOR_MAP_SWIZZLE_NONE;
  // Promotion to 256 bytes costs decode on an H200 a tenth of its bandwidth.
  const auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const Driver& driver = Driver::get();
  auto* const to = reinterpret_cast<CUtensorMap*>(tma.map);
  const auto interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  const auto fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  CUresult result;
  if (parameter.kind == Kind::im2col) {
    const int dims = std::clamp(traversal.dims, 1, 3);
    sizes[dims + 1] = sizes[abi::max_rank - 1], strides[dims + 1] = strides[abi::max_rank - 1];
    std::copy_n(traversal.stride, dims, steps + 1);
    result = driver.cuTensorMapEncodeIm2col(to, type, dims + 2, map.data, sizes, strides + 1,
                                            traversal.lower, traversal.upper, box[0], box[1], steps,
                                            interleave, swizzle, promotion, fill);
  } else {
    result = driver.cuTensorMapEncodeTiled(to, type, abi::max_rank, map.data, sizes, strides + 1,
                                           box, steps, interleave, swizzle, promotion, fill);
  }
  driver.check(result, "make a tensor map for", parameter.label);
}

// Calls `use` with the parameter's place among the bytes, as its own type.
template <class Use>
bool with_number(const Parameter& parameter, unsigned char* bytes, Use use) {
  void* const to = bytes + parameter.offset;
  const bool wide = parameter.item_bytes == 8;
  if (parameter.kind == Kind::boolean) return use(*static_cast<bool*>(to));
  if (parameter.kind == Kind::real)
    return wide ? use(*static_cast<double*>(to)) : use(*static_cast<float*>(to));
  return wide ? use(*static_cast<int64_t*>(to)) : use(*static_cast<int32_t*>(to));
}

// Both return whether it fits. Floats also take integers, but nothing is truncated.
inline bool write_number(const Parameter& parameter, py::handle number, unsigned char* bytes) {
  return with_number(parameter, bytes, [&]<class T>(T& to) {
    py::detail::make_caster<T> caster;
    return caster.load(number, std::is_floating_point_v<T>) && (to = static_cast<T>(caster), true);
  });
}

inline bool write_number(const Parameter& parameter, double number, unsigned char* bytes) {
  return with_number(parameter, bytes, [&]<class T>(T& to) {
    to = T(std::conditional_t<std::is_floating_point_v<T>, double, int64_t>(number));
    return std::is_floating_point_v<T> || to == number;
  });
}

}  // namespace vidrial::launcher
