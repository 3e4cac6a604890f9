// Repeats the launches of an earlier call whose inputs differed only in their addresses.
// torch_vidrial/tuning/recording.py records them.
#pragma once

#include <memory>
#include <unordered_map>

#include "kernel.h"
#include "signature.h"

namespace vidrial::launcher {

// Memory is numbered: first the call's input tensors, then the blanks, which its kernels fill.
struct Launch {
  // `sources` has the memory of each argument, or -1 if it is no tensor.
  Launch(py::object kernel, int device, Grid grid, const py::tuple& arguments,
         std::vector<int> sources)
      : owner(kernel), kernel(kernel.cast<Kernel*>()), grid(grid), sources(std::move(sources)) {
    if (!this->kernel->pack(device, arguments, packed).empty())
      throw py::value_error("a launch that copies a tensor cannot be repeated");
    const DeviceGuard guard(device);
    this->kernel->write_maps(packed);
  }

  void start(const DeviceGuard& guard, uintptr_t stream,
             const std::vector<uintptr_t>& addresses) const {
    Packed moved = packed;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i] >= 0) kernel->move_tensor(i, addresses[sources[i]], moved);
    }
    kernel->start(guard, stream, grid, moved);
  }

  py::object owner;
  Kernel* kernel;
  Grid grid;
  std::vector<int> sources;
  Packed packed;
};

struct Replay {
  std::vector<py::tuple> allocations;           // the shape, strides and dtype of each
  std::vector<std::pair<int, int64_t>> blanks;  // an allocation, and the bytes into it
  std::vector<Launch> launches;
  int results;         // how many of the allocations, from the first on
  py::object collect;  // from a list of those to what the call returns
};

class Replays {
 public:
  // `allocate` uses PyTorch's current device.
  Replays(py::tuple tensor_types, py::object current_device, py::object stream_of,
          py::object allocate)
      : tensor_types(tensor_types),
        current_device(current_device),
        stream_of(stream_of),
        allocate(allocate) {}

  // The call's result; or None if it is new; or False if it cannot be repeated.
  py::object run(const py::tuple& inputs) const {
    Signature call;
    if (!call.read(inputs, tensor_types) || current_device().cast<int>() != call.device)
      return py::bool_(false);
    const auto found = known.find(call.key);
    if (found == known.end()) return py::none();
    // Another thread may forget it during a launch.
    const std::shared_ptr<Replay> replay = found->second;
    return replay ? repeat(*replay, call) : py::bool_(false);
  }

  void add(const py::tuple& inputs, std::shared_ptr<Replay> replay) {
    Signature call;
    if (!call.read(inputs, tensor_types)) return;
    if (known.size() >= most_known) clear();
    known[call.key] = std::move(replay);
  }

  void clear() { known.clear(); }

 private:
  py::object repeat(const Replay& replay, Signature& call) const {
    std::vector<py::object> made;
    for (const py::tuple& layout : replay.allocations) {
      made.push_back(
          py::reinterpret_steal<py::object>(PyObject_CallObject(allocate.ptr(), layout.ptr())));
      if (!made.back()) throw py::error_already_set();
    }
    for (const auto& [allocation, bytes] : replay.blanks)
      call.addresses.push_back(address_of(made[allocation]) + bytes);

    const auto stream = stream_of(call.device).cast<uintptr_t>();
    const DeviceGuard guard(call.device);
    for (const Launch& launch : replay.launches) launch.start(guard, stream, call.addresses);

    py::list results;
    for (int i = 0; i < replay.results; ++i) results.append(made[i]);
    return replay.collect(results);
  }

  static constexpr size_t most_known = 512;
  const py::tuple tensor_types;
  const py::object current_device, stream_of, allocate;
  std::unordered_map<std::string, std::shared_ptr<Replay>> known;
};

}  // namespace vidrial::launcher
