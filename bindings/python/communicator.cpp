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
    const std::string spelled{name(choice)};
    if (value.equal(nb::str(spelled.c_str()))) return choice;
    names += (names.empty() ? "one of " : ", ") + spelled;
  }
  refuse(argument, value, names.c_str());
}

Options make_options(const Text& device, std::optional<double> timeout, nb::handle algorithm,
                     nb::handle protocol, nb::handle instruction_set, nb::handle relaxed) {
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
  options.instruction_set = choose("instruction_set", instruction_set,
                                   {InstructionSet::automatic, InstructionSet::portable,
                                    InstructionSet::avx2, InstructionSet::avx512});
  if (!relaxed.is_none()) {
    if (!nb::isinstance<nb::bool_>(relaxed)) refuse("relaxed", relaxed, "True or False");
    options.relaxed = nb::cast<bool>(relaxed);
  }
  return options;
}

Rank join(nb::handle nranks, nb::handle rank, const std::string& id, const Options& options) {
  const int size = to_int(nranks, "nranks");
  const int index = to_int(rank, "rank");
  return Rank{without_gil([&] {
    return Communicator{size, index, UniqueId::from_hex(id), options};
  })};
}

Rank join_launch(const Options& options) {
  return Rank{without_gil([&] { return Communicator::from_environment(options); })};
}

nb::list create_all(const std::vector<std::string>& device_names, const Options& options) {
  std::vector<Device> devices;
  devices.reserve(device_names.size());
  for (const std::string& device : device_names) devices.push_back(Device::parse(device));
  nb::list ranks;
  for (auto& comm : without_gil([&] { return Communicator::create_all(devices, options); })) {
    ranks.append(Rank{std::move(comm)});
  }
  return ranks;
}

Rank split(Rank& rank, nb::handle color, nb::handle key, const Options& options) {
  const int group = color.is_none() ? Communicator::no_color : to_int(color, "color");
  const int order = to_int(key, "key");
  return Rank{without_gil([&] { return rank.comm.split(group, order, options); })};
}

Rank shrink(Rank& rank, const nb::list& exclude_ranks, const Options& options,
            std::optional<bool> require_majority, std::optional<bool> check_retry) {
  std::vector<int> exclude;
  for (const nb::handle item : exclude_ranks) {
    exclude.push_back(to_int(item, "an item of exclude_ranks"));
  }
  return Rank{without_gil([&] {
    return rank.comm.shrink(exclude, options, {require_majority, check_retry});
  })};
}

nb::list survivors(const Rank& rank) {
  nb::list all;
  for (const auto& [old_rank, call, collectives] : rank.comm.survivors())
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

nb::capsule register_buffer(Rank& rank, nb::handle address, std::size_t bytes, nb::handle owner) {
  const std::shared_ptr<const void> shared = share(owner);
  const ConstBuffer buffer{to_address(address), bytes, DataType::uint8};
  auto* registration =
      new Registration{without_gil([&] { return rank.comm.register_buffer(buffer, shared); })};
  return nb::capsule{registration, [](void* held) noexcept {
                       without_gil([held] { delete static_cast<Registration*>(held); });
                     }};
}

nb::object first_error(const Rank& rank) {
  const auto error = rank.comm.error();
  return error ? to_exception(*error) : nb::none();
}

void destroy(Rank& rank) {
  // Destroying waits for the current call to end, and that one may be waiting for this handler.
  const auto end = in_signal_handler() ? &Communicator::abort : &Communicator::destroy;
  without_gil([&] { (rank.comm.*end)(); });
}

}  // namespace

void bind_communicator(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Options>(module, "Options")
      .def_static("make", make_options, any, any, any, any, any, any);

  nb::class_<Rank> type(module, "Rank");
  type.def_static("none", [] { return Rank{Communicator{}}; })
      .def_static("join", join, any, any, nb::arg(), nb::arg())
      .def_static("join_launch", join_launch)
      .def_static("create_all", create_all)
      .def("is_held", [](const Rank& rank) { return static_cast<bool>(rank.comm); })
      .def("rank", [](const Rank& rank) { return rank.comm.rank(); })
      .def("size", [](const Rank& rank) { return rank.comm.size(); })
      .def("host_of", [](const Rank& rank,
                         nb::handle peer) { return rank.comm.host_of(to_int(peer, "rank")); })
      .def("device", [](const Rank& rank) { return name(rank.comm.device()); })
      .def("timeout", [](const Rank& rank) { return rank.comm.options().timeout->count(); })
      .def("last_choice",
           [](const Rank& rank) {
             const Choice choice = rank.comm.last_choice();
             return nb::make_tuple(std::string{name(choice.algorithm)},
                                   std::string{name(choice.protocol)});
           })
      .def("split", split, any, any, nb::arg())
      .def("shrink", shrink, nb::arg(), nb::arg(), any, any)
      .def("survivors", survivors)
      .def("lost_ranks", [](const Rank& rank) { return rank.comm.lost_ranks(); })
      .def("register_buffer", register_buffer)
      .def("synchronize", [](Rank& rank) { without_gil([&] { rank.comm.synchronize(); }); })
      .def("error", first_error)
      .def("abort", [](Rank& rank) { without_gil([&] { rank.comm.abort(); }); })
      .def("destroy", destroy);
  bind_collectives(type);
}

}  // namespace allfold::python
