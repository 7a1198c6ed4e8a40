// The Python module. It uses pybind11, because that is what PyTorch's classes are bound with.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>

#include "backend.hpp"
#include "background.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

PYBIND11_MODULE(_allfold_backend, module) {
  namespace py = pybind11;
  using namespace allfold::pytorch;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<Backend, c10::intrusive_ptr<Backend>, c10d::Backend>(module, "Backend")
      // PyTorch asks these of any back end that can split, although only NCCL's has them. A
      // subgroup here needs nothing from the ranks outside it, and has no options to inherit.
      .def("perform_nocolor_split", [](const Backend&, const py::object&) {})
      .def_property_readonly("options", [](const Backend&) { return py::none(); });

  module.def(
      "create",
      [](const Backend::StorePtr& store, int rank, int size, Milliseconds timeout) {
        return c10::make_intrusive<Backend>(store, rank, size, timeout);
      },
      without_gil);
  module.def("prepare_for_exit", &prepare_for_exit, without_gil);
}
