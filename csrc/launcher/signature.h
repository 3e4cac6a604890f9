// All that a plan may depend on, of a call's inputs.
#pragma once

#include <vector>

#include "arguments.h"

namespace vidrial::launcher {

class Signature {
 public:
  std::string key;
  std::vector<uintptr_t> addresses;
  int device = -1;  // of the first tensor

  // False if an input is of a kind that a key cannot hold, or the first tensor is not on a GPU.
  bool read(const py::tuple& inputs, const py::tuple& tensor_types) {
    key.reserve(512), addresses.reserve(16);
    for (const py::handle input : inputs) {
      PyObject* const object = input.ptr();
      append(Py_TYPE(object));
      if (input.is_none() || PyBool_Check(object)) {
        append(object);
      } else if (PyLong_CheckExact(object)) {
        int overflow;
        append(PyLong_AsLongLongAndOverflow(object, &overflow));
        if (overflow) return false;
      } else if (PyFloat_CheckExact(object)) {
        append(PyFloat_AS_DOUBLE(object));
      } else if (PyUnicode_CheckExact(object)) {
        const auto text = input.cast<std::string>();
        append(text.size()), key += text;
      } else if (PySequence_Contains(tensor_types.ptr(), py::type::handle_of(input).ptr()) != 1 ||
                 !read_tensor(input)) {
        return false;
      }
    }
    return device >= 0;
  }

 private:
  bool read_tensor(py::handle tensor) try {
    const TensorNames& names = TensorNames::get();
    append(py::getattr(tensor, names.dtype).ptr());
    const int place = call_method(tensor, names.get_device).cast<int>();
    if (addresses.empty()) device = place;
    append(place);
    append_all(py::getattr(tensor, names.shape));
    append_all(call_method(tensor, names.stride));
    // A recording tells its inputs apart by address, so the same ones must coincide.
    const uintptr_t address = address_of(tensor);
    append(std::ranges::find(addresses, address) - addresses.begin());
    append(char(address % 16));
    addresses.push_back(address);
    return true;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return false;  // as a sparse tensor has no address
  }

  void append_all(const py::tuple& numbers) {
    append(numbers.size());
    for (const py::handle number : numbers) append(PyLong_AsLongLong(number.ptr()));
  }

  template <class T>
  void append(T value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
};

}  // namespace vidrial::launcher
