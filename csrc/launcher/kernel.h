// Loads a cubin, and launches it with Python arguments.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <cstddef>
#include <map>
#include <vector>

#include "arguments.h"

namespace vidrial::launcher {

// CUDA allows four times as much, but each launch has these on its stack.
constexpr int max_argument_bytes = 8192;

using Grid = std::array<unsigned, 3>;

static_assert(abi::map_alignment % alignof(CUtensorMap) == 0);

struct Packed {
  Packed() {}  // zeroing it would take as long as filling it
  alignas(abi::map_alignment) unsigned char bytes[max_argument_bytes];
};

class Kernel {
 public:
  // For device -1, `emulate` gets the grid, the arguments' bytes and each tensor's layout.
  Kernel(std::string name, std::string cubin, int threads, int blocks_per_cluster,
         bool starts_early, int shared_bytes, int argument_bytes, std::vector<Parameter> parameters,
         py::object emulate)
      : parameters(std::move(parameters)),
        name(std::move(name)),
        cubin(std::move(cubin)),
        threads(threads),
        blocks_per_cluster(blocks_per_cluster),
        shared_bytes(shared_bytes),
        starts_early(starts_early),
        emulate(emulate),
        last_maps(this->parameters.size()) {
    if (argument_bytes > max_argument_bytes) throw py::value_error(this->name + " takes over 8 KB");
  }

  // Launches, unless some tensors must first be copied: then it returns their positions.
  std::vector<int> launch(int device, uintptr_t stream, Grid grid, const py::tuple& arguments) {
    if (arguments.size() != parameters.size()) {
      throw py::type_error(name + " takes " + std::to_string(parameters.size()) +
                           " arguments, not " + std::to_string(arguments.size()));
    }
    Packed packed;
    std::vector<int> misfits;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      const py::handle argument = PyTuple_GET_ITEM(arguments.ptr(), i);
      if (parameter.is_tensor()) {
        const abi::Tensor raw = read_tensor(parameter, argument, device);
        if (!write_tensor(parameter, raw, packed.bytes)) misfits.push_back(i);
      } else if (!write_number(parameter, argument, packed.bytes)) {
        throw py::type_error(parameter.label + " must be a number that fits " +
                             text_of(parameter.dtype) + ", not " + std::string(py::repr(argument)));
      }
    }
    if (misfits.empty()) start(device, stream, grid, packed);
    return misfits;
  }

  // `packed` holds all but the tensor maps.
  void start(int device, uintptr_t stream, Grid grid, Packed& packed) {
    if (grid[0] % blocks_per_cluster) {
      throw LaunchError("could not launch " + name + ": its " + std::to_string(grid[0]) +
                        " blocks along x are not whole clusters of " +
                        std::to_string(blocks_per_cluster));
    }
    if (device < 0) return start_emulated(grid, packed);
    const Driver& driver = Driver::get();
    const DeviceGuard guard(device);
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!parameters[i].has_map()) continue;
      // A loop meets the same layouts, and from the caching allocator often the same addresses.
      abi::TmaTensor& tma = tma_of(parameters[i], packed);
      const abi::Traversal traversal = traversal_of(parameters[i], packed.bytes);
      auto& [last, last_traversal] = last_maps[i];
      const bool same = std::memcmp(&tma.tensor, &last.tensor, sizeof(abi::Tensor)) == 0 &&
                        std::memcmp(&traversal, &last_traversal, sizeof(traversal)) == 0;
      if (same) tma = last;
      else encode_map(parameters[i], tma, traversal), last_maps[i] = {tma, traversal};
    }
    const CUfunction function = function_on(guard.device);
    void* pointers[] = {packed.bytes};
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = config_of(grid, attributes);
    config.hStream = reinterpret_cast<CUstream>(stream);
    if (starts_early) {
      attributes[config.numAttrs++] = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                       .value = {.programmaticStreamSerializationAllowed = 1}};
    }
    py::gil_scoped_release release;  // a launch blocks when the stream's queue is full
    driver.check(driver.cuLaunchKernelEx(&config, function, pointers, nullptr), "launch", name);
  }

  // How many can run at once. A cluster lies within one GPC, which may leave some of its SMs idle.
  int resident_clusters(int device) {
    const Driver& driver = Driver::get();
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    CUlaunchAttribute attribute;
    const CUlaunchConfig config = config_of({unsigned(blocks_per_cluster), 1, 1}, &attribute);
    int count;
    driver.check(driver.cuOccupancyMaxActiveClusters(&count, function_on(guard.device), &config),
                 "count the resident clusters of", name);
    return count;
  }

  const std::vector<Parameter> parameters;

 private:
  // The size of a cluster takes the first of the attributes.
  CUlaunchConfig config_of(Grid grid, CUlaunchAttribute* attributes) const {
    CUlaunchConfig config{
        grid[0], grid[1], grid[2], unsigned(threads), 1, 1, unsigned(shared_bytes)};
    config.attrs = attributes;
    if (blocks_per_cluster > 1) {
      attributes[config.numAttrs++] = {
          .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
          .value = {.clusterDim = {unsigned(blocks_per_cluster), 1, 1}}};
    }
    return config;
  }

  static abi::TmaTensor& tma_of(const Parameter& parameter, Packed& packed) {
    return *reinterpret_cast<abi::TmaTensor*>(packed.bytes + parameter.offset);
  }

  void start_emulated(Grid grid, Packed& packed) const {
    py::dict tensors;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (!parameter.is_tensor()) continue;
      const auto& raw = *reinterpret_cast<abi::Tensor*>(packed.bytes + parameter.tensor_offset());
      if (parameter.has_map()) new (tma_of(parameter, packed).map) auto(map_of(parameter, raw));
      tensors[py::int_(i)] = py::make_tuple(uintptr_t(raw.data), raw.item_bytes,
                                            std::vector(raw.shape, raw.shape + parameter.rank),
                                            std::vector(raw.stride, raw.stride + parameter.rank));
    }
    emulate(grid, py::bytes(reinterpret_cast<const char*>(packed.bytes), sizeof(packed)), tensors);
  }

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
  const int threads, blocks_per_cluster, shared_bytes;
  const bool starts_early;
  const py::object emulate;
  std::vector<std::pair<abi::TmaTensor, abi::Traversal>> last_maps;
  std::map<CUdevice, CUkernel> loaded;
};

}  // namespace vidrial::launcher
