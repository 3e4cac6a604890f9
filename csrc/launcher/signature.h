// Reads a call's inputs into a key, and into the numbers that a replay computes with.
#pragma once

#include <array>
#include <vector>

#include "dlpack.h"

namespace vidrial::launcher {

class Signature {
 public:
  std::string key;             // all but those numbers
  std::vector<double> values;  // of each tensor: its address, its sizes and its strides
  int device = -1;             // of the first tensor
  bool requires_grad = false;

  Signature(const TensorReader& reader, bool grad_mode) : reader(reader), grad_mode(grad_mode) {
    key.reserve(512), values.reserve(512);
  }

  // False if an input is of a kind that a key cannot hold.
  bool read(const py::tuple& inputs) {
    append(inputs.size());
    for (const py::handle input : inputs) {
      PyObject* const object = input.ptr();
      const bool singleton = input.is_none() || PyBool_Check(object);
      append(singleton ? object : reinterpret_cast<PyObject*>(Py_TYPE(object)));
      if (singleton) continue;
      if (PyLong_CheckExact(object)) {
        int overflow;
        append(PyLong_AsLongLongAndOverflow(object, &overflow));
        if (overflow) return false;
      } else if (PyFloat_CheckExact(object)) {
        append(PyFloat_AS_DOUBLE(object));
      } else if (PyUnicode_CheckExact(object)) {
        const auto text = input.cast<std::string>();
        append(text.size()), key += text;
      } else if (PyTuple_Check(object) || PyList_CheckExact(object)) {
        if (!read(py::tuple(py::reinterpret_borrow<py::object>(input)))) return false;
      } else if (!read_tensor(input)) {
        return false;
      }
    }
    return true;
  }

  template <class T>
  void append(T value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

 private:
  bool read_tensor(py::handle object) {
    const TensorNames& names = TensorNames::get();
    DLTensor x;
    // The memory of a lazily negated tensor does not hold its values.
    if (!reader.read(object, x) || call_method(object, names.is_neg).ptr() == Py_True) return false;
    if (x.device_type != DLTensor::cuda && x.device_type != DLTensor::cpu) return false;
    const int place = x.device_type == DLTensor::cuda ? x.device_id : -1;
    if (values.empty()) device = place;
    if (grad_mode && !requires_grad)
      requires_grad = py::getattr(object, names.requires_grad).ptr() == Py_True;
    append(std::array{int(x.dtype), place, x.rank});
    values.push_back(x.address());
    values.insert(values.end(), x.shape, x.shape + x.rank);
    values.insert(values.end(), x.strides, x.strides + x.rank);
    return true;
  }

  const TensorReader& reader;
  const bool grad_mode;
};

}  // namespace vidrial::launcher
