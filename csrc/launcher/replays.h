// Repeats the launches of a traced call, at any sizes and addresses for which its guards hold.
// torch_vidrial/runtime/lowering.py writes them. An int here is mostly a place among a tape's
// values.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "kernel.h"
#include "signature.h"
#include "tape.h"

namespace vidrial::launcher {

using Places = std::vector<int>;

// A number, or a tensor that starts `value` bytes into an allocation. With -1, that is its address.
struct Argument {
  int value, allocation, item_bytes;
  Places shape, strides;
};

struct Launch {
  std::shared_ptr<Kernel> kernel;
  Places grid;
  std::vector<std::optional<Argument>> arguments;
};

struct Replay {
  std::vector<Instruction> tape;
  std::vector<Launch> launches;  // with none, such calls must be planned in Python
  std::vector<std::tuple<Places, Places, py::object>> allocations;  // shape, strides and dtype
  py::object allocate;
  // Their values count elements, and are -1 for a result that is the allocation itself.
  std::vector<std::optional<Argument>> results;
  py::object container;  // the type that holds them, or None for a single one
  py::object finish;     // None, or what gets the inputs and the result, and gives the call's
};

// `emulated` numbers the emulated GPU, and is 0 if there is none. In `grad_mode`, calls whose
// inputs require gradients have replays of their own.
class Replays {
 public:
  Replays(py::tuple tensor_types, py::object current_device, py::object stream_of)
      : reader(tensor_types), current_device(current_device), stream_of(stream_of) {}

  // The call's result; or None if no trace fits it; or False if it must be planned in Python.
  py::object run(const py::tuple& inputs, int emulated, bool grad_mode) {
    Signature call(reader, grad_mode);
    if (!read(call, inputs, emulated)) return py::bool_(false);
    const auto found = known.find(call.key);
    if (found == known.end()) return py::none();
    auto& replays = found->second;
    const size_t read_values = call.values.size();
    for (auto each = replays.begin(); each != replays.end(); ++each) {
      call.values.resize(read_values);
      if (!evaluate((*each)->tape, call.values)) continue;
      std::rotate(replays.begin(), each, each + 1);
      const std::shared_ptr<Replay> replay = replays[0];  // which another thread may forget
      return replay->launches.empty() ? py::bool_(false) : repeat(*replay, call, inputs);
    }
    return py::none();
  }

  void add(const py::tuple& inputs, int emulated, bool grad_mode, std::shared_ptr<Replay> replay) {
    Signature call(reader, grad_mode);
    if (!read(call, inputs, emulated)) return;
    if (count >= most_in_all) clear();
    auto& replays = known[call.key];
    if (replays.size() == most_for_a_key) replays.pop_back(), --count;
    replays.insert(replays.begin(), std::move(replay)), ++count;
  }

  void clear() { known.clear(), count = 0; }

  size_t count = 0;

 private:
  bool read(Signature& call, const py::tuple& inputs, int emulated) const {
    if (!call.read(inputs) || call.values.empty()) return false;
    call.append(emulated), call.append(call.requires_grad);
    // The allocator uses PyTorch's current device.
    return call.device < 0 ? emulated != 0 : current_device().cast<int>() == call.device;
  }

  py::object repeat(const Replay& replay, const Signature& call, const py::tuple& inputs) const {
    const auto integers = [&](const Places& places) {
      py::tuple tuple(places.size());
      for (size_t i = 0; i < places.size(); ++i)
        PyTuple_SET_ITEM(tuple.ptr(), i, PyLong_FromLongLong(call.values[places[i]]));
      return tuple;
    };
    std::vector<py::object> made(replay.allocations.size());
    std::vector<uintptr_t> addresses(made.size());
    for (size_t i = 0; i < made.size(); ++i) {
      const auto& [shape, strides, dtype] = replay.allocations[i];
      DLTensor tensor;
      made[i] = replay.allocate(integers(shape), integers(strides), dtype);
      if (!reader.read(made[i], tensor)) return py::bool_(false);
      addresses[i] = tensor.address();
    }
    std::vector<Packed> packed(replay.launches.size());
    for (size_t i = 0; i < packed.size(); ++i) {
      if (!pack(replay.launches[i], call.values, addresses, packed[i])) return py::bool_(false);
    }
    const uintptr_t stream = call.device < 0 ? 0 : stream_of(call.device).cast<uintptr_t>();
    for (size_t i = 0; i < packed.size(); ++i) {
      const Launch& launch = replay.launches[i];
      Grid grid;
      for (int dim = 0; dim < 3; ++dim) grid[dim] = call.values[launch.grid[dim]];
      launch.kernel->start(call.device, stream, grid, packed[i]);
    }

    py::list results;
    for (const std::optional<Argument>& x : replay.results) {
      if (!x || x->value < 0) {
        results.append(x ? made[x->allocation] : py::none());
      } else {
        results.append(made[x->allocation].attr("as_strided")(
            integers(x->shape), integers(x->strides), int64_t(call.values[x->value])));
      }
    }
    const py::object result =
        replay.container.is_none() ? py::object(results[0]) : replay.container(results);
    return replay.finish.is_none() ? result : replay.finish(inputs, result);
  }

  // False if a number does not fit its parameter, or a tensor needs an aligned copy.
  static bool pack(const Launch& launch, const std::vector<double>& values,
                   const std::vector<uintptr_t>& addresses, Packed& packed) {
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const Parameter& parameter = launch.kernel->parameters[i];
      const std::optional<Argument>& argument = launch.arguments[i];
      if (!parameter.is_tensor()) {
        if (!write_number(parameter, values[argument->value], packed.bytes)) return false;
        continue;
      }
      abi::Tensor raw{};
      if (argument) {
        const uintptr_t start = argument->allocation < 0 ? 0 : addresses[argument->allocation];
        raw.data = reinterpret_cast<void*>(start + uintptr_t(values[argument->value]));
        raw.item_bytes = argument->item_bytes;
        for (int dim = 0; dim < parameter.rank; ++dim)
          set_dim(parameter, raw, dim, values[argument->shape[dim]],
                  values[argument->strides[dim]]);
      }
      if (!write_tensor(parameter, raw, packed.bytes)) return false;
    }
    return true;
  }

  static constexpr size_t most_for_a_key = 64, most_in_all = 512;
  const TensorReader reader;
  const py::object current_device, stream_of;
  std::unordered_map<std::string, std::vector<std::shared_ptr<Replay>>> known;
};

}  // namespace vidrial::launcher
