// Making, inspecting and ending communicators.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <initializer_list>

#include "call.hpp"

namespace allfold::python {
namespace {

using Text = std::optional<std::string>;

template <class Enum>
Enum choose(const char* argument, nb::handle value, std::initializer_list<Enum> choices) {
  if (value.is_none()) return Enum::automatic;
  std::string names;
  for (const Enum choice : choices) {
    const std::string choice_name{name(choice)};
    if (value.equal(nb::str(choice_name.c_str()))) return choice;
    names += (names.empty() ? "one of " : ", ") + choice_name;
  }
  refuse(argument, value, names.c_str());
}

std::optional<bool> to_switch(const char* argument, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::bool_>(value)) refuse(argument, value, "True or False");
  return nb::cast<bool>(value);
}

Options make_options(const Text& device, std::optional<double> timeout, nb::handle algorithm,
                     nb::handle protocol, nb::handle instruction_set, nb::handle relaxed,
                     nb::handle check_finite, const nb::bytes& group_name) {
  Options options;
  if (device) options.device = Device::parse(*device);
  if (timeout) options.timeout = std::chrono::duration<double>{*timeout};
  options.algorithm =
      choose("algorithm", algorithm,
             {Algorithm::automatic, Algorithm::one_shot, Algorithm::two_shot, Algorithm::general,
              Algorithm::multimem_one_shot, Algorithm::multimem_two_shot});
  options.protocol = choose(
      "protocol", protocol,
      {Protocol::automatic, Protocol::ll, Protocol::simple, Protocol::direct, Protocol::ll128});
  options.instruction_set =
      choose("instruction_set", instruction_set,
             {InstructionSet::automatic, InstructionSet::portable, InstructionSet::avx2,
              InstructionSet::avx512, InstructionSet::neon});
  options.relaxed = to_switch("relaxed", relaxed);
  options.check_finite = to_switch("check_finite", check_finite);
  options.name.assign(group_name.c_str(), group_name.size());
  return options;
}

CommunicatorHandle join(nb::handle nranks, nb::handle rank, const std::string& id,
                        const Options& options) {
  const int size = to_int(nranks, "nranks");
  const int index = to_int(rank, "rank");
  return CommunicatorHandle{without_gil([&] {
    return Communicator{size, index, UniqueId::from_hex(id), options};
  })};
}

CommunicatorHandle join_launch(const Options& options) {
  return CommunicatorHandle{without_gil([&] { return Communicator::from_environment(options); })};
}

nb::list create_all(const std::vector<std::string>& device_names, const Options& options) {
  std::vector<Device> devices;
  devices.reserve(device_names.size());
  for (const std::string& device : device_names) devices.push_back(Device::parse(device));
  nb::list ranks;
  for (auto& comm : without_gil([&] { return Communicator::create_all(devices, options); })) {
    ranks.append(CommunicatorHandle{std::move(comm)});
  }
  return ranks;
}

CommunicatorHandle split(CommunicatorHandle& self, nb::handle color, nb::handle key,
                         const Options& options) {
  const int group = color.is_none() ? Communicator::no_color : to_int(color, "color");
  const int order = to_int(key, "key");
  return CommunicatorHandle{without_gil([&] { return self.comm.split(group, order, options); })};
}

CommunicatorHandle shrink(CommunicatorHandle& self, const nb::list& exclude_ranks,
                          const Options& options, std::optional<bool> require_majority,
                          std::optional<bool> check_retry) {
  std::vector<int> exclude;
  for (const nb::handle item : exclude_ranks) {
    exclude.push_back(to_int(item, "an item of exclude_ranks"));
  }
  return CommunicatorHandle{without_gil([&] {
    return self.comm.shrink(exclude, options, {require_majority, check_retry});
  })};
}

CommunicatorHandle grow(CommunicatorHandle& self, nb::handle nranks, const Text& hex,
                        const Options& options) {
  const int size = to_int(nranks, "nranks");
  const auto id = hex ? std::optional{UniqueId::from_hex(*hex)} : std::nullopt;
  return CommunicatorHandle{without_gil([&] { return self.comm.grow(size, id, options); })};
}

nb::list survivors(const CommunicatorHandle& self) {
  nb::list all;
  for (const auto& [old_rank, call, collectives] : self.comm.survivors())
    all.append(nb::make_tuple(old_rank, call, collectives));
  return all;
}

/// A reference that any thread may drop.
std::shared_ptr<const void> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (Py_IsInitialized() == 0) return;
            park_if_python_exits([held] {
              const PyGILState_STATE state = PyGILState_Ensure();
              Py_DECREF(held);
              PyGILState_Release(state);
            });
          }};
}

nb::capsule register_buffer(CommunicatorHandle& self, nb::handle address, std::size_t bytes,
                            nb::handle owner) {
  const std::shared_ptr<const void> shared = share(owner);
  const ConstBuffer buffer{to_address(address), bytes, DataType::uint8};
  auto* registration =
      new Registration{without_gil([&] { return self.comm.register_buffer(buffer, shared); })};
  return nb::capsule{registration, [](void* held) noexcept {
                       without_gil([held] { delete static_cast<Registration*>(held); });
                     }};
}

nb::object first_error(const CommunicatorHandle& self) {
  const auto error = self.comm.error();
  return error ? to_exception(*error) : nb::none();
}

void destroy(CommunicatorHandle& self) {
  // Destroying waits for the current call to end, and that one may be waiting for this handler.
  const auto end = in_signal_handler() ? &Communicator::abort : &Communicator::destroy;
  without_gil([&] { (self.comm.*end)(); });
}

}  // namespace

void bind_communicator(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Options>(module, "ParsedOptions")
      .def_static("make", make_options, any, any, any, any, any, any, any, nb::arg());

  nb::class_<CommunicatorHandle> type(module, "CommunicatorHandle");
  type.def_static("none", [] { return CommunicatorHandle{Communicator{}}; })
      .def_static("join", join, any, any, nb::arg(), nb::arg())
      .def_static("join_launch", join_launch)
      .def_static("create_all", create_all)
      .def("is_held", [](const CommunicatorHandle& self) { return static_cast<bool>(self.comm); })
      .def("rank", [](const CommunicatorHandle& self) { return self.comm.rank(); })
      .def("size", [](const CommunicatorHandle& self) { return self.comm.size(); })
      .def("host_of", [](const CommunicatorHandle& self,
                         nb::handle peer) { return self.comm.host_of(to_int(peer, "rank")); })
      .def("global_rank_of",
           [](const CommunicatorHandle& self, nb::handle peer) {
             return self.comm.global_rank_of(to_int(peer, "rank"));
           })
      .def("name", [](const CommunicatorHandle& self) { return to_text(self.comm.name()); })
      .def("statistics", [](const CommunicatorHandle& self) { return statistics_of(self.comm); })
      .def("device", [](const CommunicatorHandle& self) { return name(self.comm.device()); })
      .def("timeout",
           [](const CommunicatorHandle& self) { return self.comm.options().timeout->count(); })
      .def("last_choice",
           [](const CommunicatorHandle& self) {
             const Choice choice = self.comm.last_choice();
             return nb::make_tuple(std::string{name(choice.algorithm)},
                                   std::string{name(choice.protocol)});
           })
      .def("split", split, any, any, nb::arg())
      .def("shrink", shrink, nb::arg(), nb::arg(), any, any)
      .def("grow", grow, any, any, nb::arg())
      .def("survivors", survivors)
      .def("lost_ranks", [](const CommunicatorHandle& self) { return self.comm.lost_ranks(); })
      .def("register_buffer", register_buffer)
      .def("synchronize",
           [](CommunicatorHandle& self) { without_gil([&] { self.comm.synchronize(); }); })
      .def("error", first_error)
      .def("abort", [](CommunicatorHandle& self) { without_gil([&] { self.comm.abort(); }); })
      .def("destroy", destroy);
  bind_collectives(type);
}

}  // namespace allfold::python
