// torch_vidrial._launcher: loads a cubin, and launches it with Python arguments.
#include <pybind11/stl.h>

#include <array>
#include <cstddef>
#include <map>
#include <vector>

#include "arguments.h"

namespace vidrial::launcher {

// CUDA's limit on a kernel's parameters, short of opting in to larger ones.
constexpr int max_argument_bytes = 4096;

class Kernel {
 public:
  Kernel(std::string name, std::string cubin, int threads, bool starts_early, int shared_bytes,
         int argument_bytes, std::vector<Parameter> parameters)
      : name(std::move(name)),
        cubin(std::move(cubin)),
        threads(threads),
        shared_bytes(shared_bytes),
        starts_early(starts_early),
        parameters(std::move(parameters)) {
    if (argument_bytes > max_argument_bytes) throw py::value_error(this->name + " takes over 4 KB");
  }

  // Launches, unless some tensors must first be copied: then it returns their positions.
  std::vector<int> launch(int device, uintptr_t stream, std::array<unsigned, 3> grid,
                          const py::tuple& arguments) {
    if (arguments.size() != parameters.size()) {
      throw py::type_error(name + " takes " + std::to_string(parameters.size()) +
                           " arguments, not " + std::to_string(arguments.size()));
    }
    alignas(64) unsigned char packed[max_argument_bytes];
    std::vector<int> misfits;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (parameter.is_tensor()) {
        const abi::Tensor raw = read_tensor(parameter, arguments[i], device);
        if (!fits(parameter, raw)) misfits.push_back(i);
        const int after_map = parameter.is_tiled() ? offsetof(abi::TmaTensor, tensor) : 0;
        std::memcpy(packed + parameter.offset + after_map, &raw, sizeof(raw));
      } else {
        write_number(parameter, arguments[i], packed + parameter.offset);
      }
    }
    if (!misfits.empty()) return misfits;

    const DeviceGuard guard(device);
    for (const Parameter& parameter : parameters) {
      if (!parameter.has_map()) continue;
      write_tma(parameter, *reinterpret_cast<abi::TmaTensor*>(packed + parameter.offset));
    }
    const Driver& driver = Driver::get();
    const CUfunction function = function_on(guard.device);
    void* pointers[] = {packed};
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{
        grid[0], grid[1], grid[2], unsigned(threads), 1, 1, unsigned(shared_bytes)};
    config.hStream = reinterpret_cast<CUstream>(stream);
    if (starts_early) config.attrs = &early, config.numAttrs = 1;
    py::gil_scoped_release release;  // a launch blocks when the stream's queue is full
    driver.check(driver.cuLaunchKernelEx(&config, function, pointers, nullptr), "launch", name);
    return {};
  }

 private:
  // The code is never unloaded: a captured graph may outlive this object.
  CUfunction function_on(CUdevice device) {
    CUkernel& kernel = loaded[device];
    if (!kernel) {
      const Driver& driver = Driver::get();
      const RelaxedCapture relaxed;
      CUlibrary library;
      CUkernel found;
      CUfunction function;
      driver.check(driver.cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr,
                                            nullptr, 0),
                   "load", name);
      driver.check(driver.cuLibraryGetKernel(&found, library, name.c_str()), "find", name);
      driver.check(driver.cuKernelGetFunction(&function, found), "load", name);
      driver.check(driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               shared_bytes, found, device),
                   "reserve the shared memory of", name);
      kernel = found;
    }
    return reinterpret_cast<CUfunction>(kernel);  // the driver takes either
  }

  const std::string name, cubin;
  const int threads, shared_bytes;
  const bool starts_early;
  const std::vector<Parameter> parameters;
  std::map<CUdevice, CUkernel> loaded;
};

}  // namespace vidrial::launcher

PYBIND11_MODULE(_launcher, module) {
  using namespace vidrial::launcher;
  using namespace py::literals;

  py::register_exception<LaunchError>(module, "LaunchError", PyExc_RuntimeError);

  py::enum_<Kind>(module, "Kind")
      .value("GLOBAL", Kind::global)
      .value("INTEGERS", Kind::integers)
      .value("TMA", Kind::tma)
      .value("RAGGED_TMA", Kind::ragged_tma)
      .value("TILED", Kind::tiled)
      .value("INTEGER", Kind::integer)
      .value("REAL", Kind::real)
      .value("BOOLEAN", Kind::boolean);

  py::class_<Parameter>(module, "Parameter")
      .def(py::init<std::string, Kind, int, py::object, py::object, int, int, int, int, int, int>(),
           "label"_a, "kind"_a, "offset"_a, "dtype"_a, "narrow_dtype"_a, "item_bytes"_a, "rank"_a,
           "vector"_a, "box_rows"_a, "box_cols"_a, "swizzle_bytes"_a);

  py::class_<Kernel>(module, "Kernel")
      .def(py::init<std::string, std::string, int, bool, int, int, std::vector<Parameter>>(),
           "name"_a, "cubin"_a, "threads"_a, "starts_early"_a, "shared_bytes"_a, "argument_bytes"_a,
           "parameters"_a)
      .def("launch", &Kernel::launch);
}
