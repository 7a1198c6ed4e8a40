// The Python module. It uses pybind11, because that is what PyTorch's classes are bound with.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"
#include "python_hooks.hpp"

namespace allfold::pytorch {
namespace {

/// PyTorch's own group calls every outside back end "custom", in DDP's logs for one, and may
/// refuse it sequence numbers. Python sees this as a plain ProcessGroup, which is the only kind
/// that it coalesces for.
class NamedGroup final : public c10d::ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;
  const std::string getBackendName() const override { return "allfold"; }
  std::uint64_t getSequenceNumberForGroup() override {
    return getDefaultBackend()->getSequenceNumberForGroup();
  }
  // NOLINTNEXTLINE(modernize-use-override): only the older releases have it.
  void setSequenceNumberForGroup() {}
};

}  // namespace
}  // namespace allfold::pytorch

PYBIND11_MODULE(_allfold_backend, module) {
  namespace py = pybind11;
  using namespace allfold::pytorch;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<Backend, c10::intrusive_ptr<Backend>, c10d::Backend>(module, "Backend")
      // PyTorch asks these of any back end that can split, although only NCCL's has them. A
      // subgroup here needs nothing from the ranks outside it.
      .def("perform_nocolor_split", [](const Backend&, const py::object&) {})
      .def_property_readonly("options", &Backend::getBackendOptions)
      // The rest is what programs expect of ProcessGroupGloo.
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"), without_gil)
      .def("get_error", &Backend::getError, without_gil);

  module.def(
      "create",
      [](const Backend::StorePtr& store, int rank, int size, Milliseconds timeout,
         const std::string& name) {
        return c10::make_intrusive<Backend>(store, rank, size, timeout, name);
      },
      without_gil);
  module.def(
      "named_group",
      [](const Backend::StorePtr& store, int rank, int size) {
        return c10::intrusive_ptr<c10d::ProcessGroup>(
            c10::make_intrusive<NamedGroup>(store, rank, size));
      },
      // A store that is written in Python loses its methods with its Python object.
      py::keep_alive<0, 1>());
  bind_hooks(module);
}
