// torch_vidrial._launcher
#include <pybind11/stl.h>

#include "replays.h"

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
      .def("launch", &Kernel::launch)
      .def("pack_for_emulator", &Kernel::pack_for_emulator);

  py::class_<Launch>(module, "Launch")
      .def(py::init<py::object, int, Grid, py::tuple, std::vector<int>>(), "kernel"_a, "device"_a,
           "grid"_a, "arguments"_a, "sources"_a);

  py::class_<Replay, std::shared_ptr<Replay>>(module, "Replay")
      .def(py::init<std::vector<py::tuple>, std::vector<std::pair<int, int64_t>>,
                    std::vector<Launch>, int, py::object>(),
           "allocations"_a, "blanks"_a, "launches"_a, "results"_a, "collect"_a);

  py::class_<Replays>(module, "Replays")
      .def(py::init<py::tuple, py::object, py::object, py::object>(), "tensor_types"_a,
           "current_device"_a, "stream_of"_a, "allocate"_a)
      .def("run", &Replays::run)
      .def("add", &Replays::add)
      .def("clear", &Replays::clear);
}
