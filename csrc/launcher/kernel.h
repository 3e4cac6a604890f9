// Loads a cubin, and launches it with Python arguments.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <vector>

#include "arguments.h"

namespace vidrial::launcher {

// CUDA's limit on a kernel's parameters, short of opting in to larger ones.
constexpr int max_argument_bytes = 4096;

using Grid = std::array<unsigned, 3>;

static_assert(abi::map_alignment % alignof(CUtensorMap) == 0);

struct Packed {
  alignas(abi::map_alignment) unsigned char bytes[max_argument_bytes];
};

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
  std::vector<int> launch(int device, uintptr_t stream, Grid grid, const py::tuple& arguments) {
    Packed packed;
    const std::vector<int> misfits = pack(device, arguments, packed);
    if (!misfits.empty()) return misfits;
    const DeviceGuard guard(device);
    write_maps(packed);
    start(guard, stream, grid, packed);
    return {};
  }

  // The positions that `launch` would return, and the bytes that the emulator's kernel reads.
  std::pair<std::vector<int>, py::bytes> pack_for_emulator(const py::tuple& arguments) const {
    Packed packed{};
    const std::vector<int> misfits = pack(-1, arguments, packed);
    for (const Parameter& parameter : parameters) {
      if (!parameter.has_map()) continue;
      auto& tma = *reinterpret_cast<abi::TmaTensor*>(packed.bytes + parameter.offset);
      new (tma.map) abi::TensorMap(map_of(parameter, tma.tensor));
    }
    return {misfits, py::bytes(reinterpret_cast<const char*>(packed.bytes), sizeof(packed))};
  }

  // Writes all but the tensor maps.
  std::vector<int> pack(int device, const py::tuple& arguments, Packed& packed) const {
    if (arguments.size() != parameters.size()) {
      throw py::type_error(name + " takes " + std::to_string(parameters.size()) +
                           " arguments, not " + std::to_string(arguments.size()));
    }
    std::vector<int> misfits;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (parameter.is_tensor()) {
        const abi::Tensor raw = read_tensor(parameter, arguments[i], device);
        if (!fits(parameter, raw)) misfits.push_back(i);
        std::memcpy(packed.bytes + parameter.tensor_offset(), &raw, sizeof(raw));
      } else {
        write_number(parameter, arguments[i], packed.bytes + parameter.offset);
      }
    }
    return misfits;
  }

  // The driver wants a current context for this and for `move_tensor`.
  void write_maps(Packed& packed) const {
    for (const Parameter& parameter : parameters) {
      if (!parameter.has_map()) continue;
      encode_map(parameter, *reinterpret_cast<abi::TmaTensor*>(packed.bytes + parameter.offset));
    }
  }

  void move_tensor(int position, uintptr_t address, Packed& packed) const {
    const Parameter& parameter = parameters[position];
    void* const data = reinterpret_cast<void*>(address);
    reinterpret_cast<abi::Tensor*>(packed.bytes + parameter.tensor_offset())->data = data;
    if (!parameter.has_map()) return;
    auto& tma = *reinterpret_cast<abi::TmaTensor*>(packed.bytes + parameter.offset);
    const Driver& driver = Driver::get();
    driver.check(driver.cuTensorMapReplaceAddress(reinterpret_cast<CUtensorMap*>(tma.map), data),
                 "move the tensor map of", parameter.label);
  }

  void start(const DeviceGuard& guard, uintptr_t stream, Grid grid, Packed& packed) {
    const Driver& driver = Driver::get();
    const CUfunction function = function_on(guard.device);
    void* pointers[] = {packed.bytes};
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{
        grid[0], grid[1], grid[2], unsigned(threads), 1, 1, unsigned(shared_bytes)};
    config.hStream = reinterpret_cast<CUstream>(stream);
    if (starts_early) config.attrs = &early, config.numAttrs = 1;
    py::gil_scoped_release release;  // a launch blocks when the stream's queue is full
    driver.check(driver.cuLaunchKernelEx(&config, function, pointers, nullptr), "launch", name);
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
