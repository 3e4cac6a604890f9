// Reads a call's inputs into a key, and into the numbers that a replay computes with.
#pragma once

#include <vector>

#include "arguments.h"

namespace vidrial::launcher {

class Signature {
 public:
  std::string key;             // all but those numbers
  std::vector<double> values;  // of each tensor: its address, its sizes and its strides
  int device = -1;             // of the first tensor

  // False if an input is of a kind that a key cannot hold.
  bool read(const py::tuple& inputs, const py::tuple& tensor_types) {
    key.reserve(512), values.reserve(512);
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
      } else if (PyTuple_Check(object)) {
        if (!read(py::reinterpret_borrow<py::tuple>(input), tensor_types)) return false;
      } else if (PySequence_Contains(tensor_types.ptr(), py::type::handle_of(input).ptr()) != 1 ||
                 !read_tensor(input)) {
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
  bool read_tensor(py::handle tensor) try {
    const TensorNames& names = TensorNames::get();
    const int place = call_method(tensor, names.get_device).cast<int>();
    if (place < 0 && !py::getattr(tensor, names.is_cpu).cast<bool>()) return false;
    if (values.empty()) device = place;
    const py::tuple shape = py::getattr(tensor, names.shape);
    append(py::getattr(tensor, names.dtype).ptr()), append(place), append(shape.size());
    values.push_back(address_of(tensor));
    for (const py::tuple& numbers : {shape, py::tuple(call_method(tensor, names.stride))}) {
      for (const py::handle number : numbers) values.push_back(PyLong_AsLongLong(number.ptr()));
    }
    return true;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return false;  // as a sparse tensor has no address
  }
};

}  // namespace vidrial::launcher
