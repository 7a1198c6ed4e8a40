// The Python module. It uses pybind11, because that is what PyTorch's classes are bound with.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"
#include "python_hooks.hpp"

namespace allfold::pytorch {
namespace {

/// PyTorch's own group calls every outside back end "custom", in DDP's logs for one. Python sees
/// this as a plain ProcessGroup, which is the only kind that it coalesces for.
class NamedGroup final : public c10d::ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;
  const std::string getBackendName() const override { return "allfold"; }
};

}  // namespace
}  // namespace allfold::pytorch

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
      [](const Backend::StorePtr& store, int rank, int size, Milliseconds timeout,
         const std::string& name) {
        return c10::make_intrusive<Backend>(store, rank, size, timeout, name);
      },
      without_gil);
  module.def("named_group", [](const Backend::StorePtr& store, int rank, int size) {
    return c10::intrusive_ptr<c10d::ProcessGroup>(
        c10::make_intrusive<NamedGroup>(store, rank, size));
  });
  bind_hooks(module);
}
