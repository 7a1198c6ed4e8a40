// allfold._core. Its types are in python/allfold/_core.pyi.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "allfold/system.hpp"
#include "allfold/unique_id.hpp"
#include "interpreter.hpp"

namespace allfold::python {
namespace {

nb::dict to_dict(const GpuInfo& gpu) {
  nb::dict fields;
  fields["name"] = gpu.name;
  fields["compute_capability"] = gpu.compute_capability;
  fields["multiprocessors"] = gpu.multiprocessors;
  fields["memory_bytes"] = gpu.memory_bytes;
  fields["under_mps"] = gpu.under_mps;
  fields["peers"] = gpu.peers;
  return fields;
}

nb::dict to_dict(const UcxInfo& ucx) {
  nb::dict fields;
  fields["version"] = ucx.version;
  fields["file"] = to_text(ucx.file);
  return fields;
}

nb::list instruction_set_names() {
  nb::list names;
  for (const InstructionSet set : instruction_sets()) names.append(name(set));
  return names;
}

nb::list environment_problems() {
  nb::list problems;
  for (const std::string& problem : check_environment()) problems.append(to_text(problem));
  return problems;
}

void bind_system(nb::module_& module) {
  module.def("version", version)
      .def("instruction_sets", instruction_set_names)
      .def("built_with_cuda", built_with_cuda)
      .def("built_with_ucx", built_with_ucx)
      .def("ucx_info", [] { return to_dict(ucx_info()); })
      .def("gpu_count", [] { return without_gil(gpu_count); })
      .def("gpu_info", [](int index) { return to_dict(gpu_info(index)); })
      .def("default_device", [] { return name(without_gil(default_device)); })
      .def("parse_device", [](std::string_view text) { return name(Device::parse(text)); })
      .def("check_environment", environment_problems)
      .def("generate_id", [](bool local) {
        return (local ? UniqueId::generate_local() : UniqueId::generate()).hex();
      });
}

}  // namespace
}  // namespace allfold::python

NB_MODULE(_core, module) {
  using namespace allfold::python;
  // Daemon threads and running calls keep objects past the interpreter's end, on purpose.
  nb::set_leak_warnings(false);
  bind_interpreter(module);
  bind_known_arrays(module);
  bind_calls(module);
  bind_communicator(module);
  bind_accumulator(module);
  bind_groups(module);
  bind_manager(module);
  bind_memory(module);
  bind_status(module);
  bind_system(module);
}
