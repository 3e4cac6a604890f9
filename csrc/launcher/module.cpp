// torch_vidrial._launcher
#include "replays.h"

PYBIND11_MODULE(_launcher, module) {
  using namespace vidrial::launcher;

  py::register_exception<LaunchError>(module, "LaunchError", PyExc_RuntimeError);

  py::enum_<Kind>(module, "Kind")
      .value("GLOBAL", Kind::global)
      .value("INTEGERS", Kind::integers)
      .value("TMA", Kind::tma)
      .value("RAGGED_TMA", Kind::ragged_tma)
      .value("IM2COL", Kind::im2col)
      .value("TILED", Kind::tiled)
      .value("INTEGER", Kind::integer)
      .value("REAL", Kind::real)
      .value("BOOLEAN", Kind::boolean);

  py::class_<Parameter>(module, "Parameter")
      .def(
          py::init<std::string, Kind, int, py::object, py::object, int, int, int, int, int, int>());

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init<std::string, std::string, int, int, bool, int, int, std::vector<Parameter>,
                    py::object>())
      .def("launch", &Kernel::launch)
      .def("resident_clusters", &Kernel::resident_clusters);

  py::class_<Argument>(module, "Argument").def(py::init<int, int, int, Places, Places>());

  py::class_<Launch>(module, "Launch")
      .def(py::init<std::shared_ptr<Kernel>, Places, decltype(Launch::arguments)>());

  py::class_<Replay, std::shared_ptr<Replay>>(module, "Replay")
      .def(py::init<std::vector<Instruction>, std::vector<Launch>, decltype(Replay::allocations),
                    py::object, decltype(Replay::results), py::object, py::object>());

  py::class_<Replays>(module, "Replays")
      .def(py::init<py::tuple, py::object, py::object>())
      .def("run", &Replays::run)
      .def("add", &Replays::add)
      .def("clear", &Replays::clear)
      .def_readonly("count", &Replays::count);
}
