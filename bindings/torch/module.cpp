// The Python module. It uses pybind11, because that is what PyTorch's classes are bound with.
#include <c10/util/intrusive_ptr.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "allfold/memory.hpp"
#include "backend.hpp"
#include "failure_watch.hpp"
#include "named_group.hpp"
#include "operators.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace allfold::pytorch {
namespace {

namespace py = pybind11;

/// What Python keeps with a future.
struct CollectiveRef {
  c10::weak_intrusive_ptr<CollectiveWork> work;
  std::weak_ptr<CollectiveQueue> queue;
  OwningProcess owner;
  c10::Device device;
};

/// Never destroyed, since that would need the GIL after Python has ended.
const py::function& keep_for_ever(py::function function) {
  return *new py::function(std::move(function));
}

void bind_reservations(py::module_& module) {
  py::class_<CollectiveRef>(module, "CollectiveRef")
      .def("let_go_first",
           [](const CollectiveRef& collective) {
             const auto work = collective.work.lock();
             if (work && collective.owner.is_this_process()) work->let_go_first();
           })
      .def_property_readonly("gpus", [](const CollectiveRef& collective) {
        const c10::Device device = collective.device;
        return device.is_cpu() ? std::vector<int>{} : std::vector<int>{device.index()};
      });
  py::class_<CollectiveWork, c10::intrusive_ptr<CollectiveWork>, c10d::Work>(module, "Work")
      .def("_collective", [](const c10::intrusive_ptr<CollectiveWork>& work) {
        return CollectiveRef{c10::weak_intrusive_ptr(work), work->queue(), work->owner(),
                             work->device()};
      });
  py::class_<Reservation, std::shared_ptr<Reservation>>(module, "Reservation")
      .def(py::init([](const std::vector<const CollectiveRef*>& collectives) {
        std::vector<std::weak_ptr<CollectiveQueue>> homes;
        for (const CollectiveRef* collective : collectives) {
          if (collective->owner.is_this_process()) homes.push_back(collective->queue);
        }
        return std::make_shared<Reservation>(std::move(homes));
      }))
      .def("let_go_first", &Reservation::let_go_first)
      .def("__enter__", &Reservation::enter)
      .def("__exit__", [](Reservation& reservation, const py::args&) {
        reservation.leave(Reservation::AfterCallback::return_at_once);
      });
  module.def("is_in_callback", &Reservation::is_in_callback);
  module.def("in_background", [](py::function function) {
    in_background([held = function.release()] {
      const py::gil_scoped_acquire gil;
      try {
        py::reinterpret_steal<py::function>(held)();
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("allfold");
      }
    });
  });
}

/// From the `_cdata` of a tensor in Python.
at::Tensor tensor_at(std::uintptr_t address) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      reinterpret_cast<c10::TensorImpl*>(address)));
}

// The two functions of one of PyTorch's pluggable allocators.

void* allocate_on_gpu(std::size_t bytes, int device, void* /*stream*/) {
  try {
    return allfold::allocate(bytes, Device::cuda(device));
  } catch (const Error& error) {
    C10_THROW_ERROR(OutOfMemoryError, c10::str("allfold: ", error.what()));
  }
}

void free_on_gpu(void* memory, std::size_t /*bytes*/, int /*device*/, void* /*stream*/) {
  allfold::deallocate(memory);
}

void bind_gpu_memory(py::module_& module) {
  module.attr("GPU_ALLOCATOR") = py::make_tuple(reinterpret_cast<std::uintptr_t>(&allocate_on_gpu),
                                                reinterpret_cast<std::uintptr_t>(&free_on_gpu));
  module.def("set_gpu_pool", [](py::function function) {
    TensorAllocator::on_gpu = [&allocate = keep_for_ever(std::move(function))](std::int64_t bytes,
                                                                               int device) {
      const py::gil_scoped_acquire gil;
      const py::object tensor = allocate(bytes, device);
      return tensor_at(tensor.attr("_cdata").cast<std::uintptr_t>());
    };
  });
}

/// The type and the shape of each.
py::list to_python(const RecordedTensors& tensors) {
  py::list all;
  for (const std::int64_t* next = tensors.begin(); next != tensors.end();) {
    const char* const type = c10::toString(static_cast<c10::ScalarType>(next[0]));
    const std::vector<std::int64_t> shape(next + 2, next + 2 + next[1]);
    all.append(py::make_tuple(type, shape));
    next += 2 + shape.size();
  }
  return all;
}

py::dict to_python(const RecordedCall& call) {
  using namespace py::literals;
  py::object message = py::none();
  if (call.message) {
    message = py::dict("is_send"_a = call.message->is_send, "peer"_a = call.message->peer,
                       "number"_a = call.message->number);
  }
  return py::dict("id"_a = call.id, "group"_a = call.group->identity,
                  "collectives"_a = call.counts.collectives, "messages"_a = call.counts.messages,
                  "message"_a = message, "backend"_a = call.backend, "name"_a = call.name,
                  "inputs"_a = to_python(call.inputs), "outputs"_a = to_python(call.outputs),
                  "time_created_ns"_a = call.time_created_ns, "timeout_ms"_a = call.timeout.count(),
                  "thread"_a = call.thread, "is_on_gpu"_a = call.is_on_gpu,
                  "is_completed"_a = call.is_completed);
}

void bind_flight_recorder(py::module_& module) {
  py::class_<GroupIdentity>(module, "GroupIdentity")
      .def_readonly("name", &GroupIdentity::name)
      .def_readonly("description", &GroupIdentity::description)
      .def_readonly("ranks", &GroupIdentity::ranks)
      .def_readonly("is_standalone", &GroupIdentity::is_standalone)
      .def_readonly("is_shared", &GroupIdentity::is_shared)
      .def_readonly("id", &GroupIdentity::id)
      .def_readonly("rank", &GroupIdentity::rank);
  module.def("identify", [](AllfoldBackend& backend, std::string name, std::string description,
                            AllfoldBackend::Sizes ranks, bool is_shared) {
    backend.identify({std::move(name), std::move(description), std::move(ranks), false, is_shared});
  });
  module.def("start_flight_recorder", &start_flight_recorder);
  module.def("recorded_calls", [] {
    py::list all;
    for (const RecordedCall& call : recorded_calls()) all.append(to_python(call));
    return all;
  });
  module.def("take_failure", &take_failure, py::call_guard<py::gil_scoped_release>());
}

void bind_diagnostics(py::module_& module) {
  module.def("check_equal", [](AllfoldBackend& backend, std::uintptr_t body) -> py::object {
    const at::Tensor tensor = tensor_at(body);
    const std::optional<Error> error = [&] {
      const py::gil_scoped_release without_gil;
      return backend.check_equal(tensor);
    }();
    if (!error) return py::none();
    return py::make_tuple(py::bytes(error->what()), error->ranks(), error->call());
  });
  // allfold._core reads the communicator in the capsule, which lasts as long as the call.
  module.def(
      "with_communicator",
      [](const AllfoldBackend& backend, bool is_on_gpu, const py::function& read) -> py::object {
        const auto comm = backend.communicator_for(is_on_gpu ? c10::kCUDA : c10::kCPU);
        if (!comm) return py::none();
        return read(py::capsule(comm.get(), "allfold.Communicator"));
      });
}

void bind_operators(py::module_& module) {
  module.def("register_operators", [](py::function function) {
    register_operators([&search = keep_for_ever(std::move(function))](const std::string& group,
                                                                      const std::string& device) {
      const py::gil_scoped_acquire gil;
      return search(group, device).cast<c10::intrusive_ptr<AllfoldBackend>>();
    });
  });
}

/// What allfold/torch uses to follow futures, memory, operators and the end of Python.
void bind_hooks(py::module_& module) {
  bind_operators(module);
  bind_reservations(module);
  bind_gpu_memory(module);
  bind_flight_recorder(module);
  bind_diagnostics(module);
  module.def("prepare_for_exit", [] {
    const py::gil_scoped_release without_gil;
    prepare_for_exit();
    GpuOperations::end_calls_for_exit();
  });
  module.def("set_ending_check", [](py::function function) {
    AllfoldBackend::is_program_ending = [&check = keep_for_ever(std::move(function))] {
      const py::gil_scoped_acquire gil;
      return check().cast<bool>();
    };
  });
}

}  // namespace
}  // namespace allfold::pytorch

PYBIND11_MODULE(_allfold_backend, module) {
  namespace py = pybind11;
  using namespace allfold::pytorch;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<AllfoldBackend, c10::intrusive_ptr<AllfoldBackend>, c10d::Backend>(module, "Backend")
      // PyTorch asks these of any back end that can split, although only NCCL's has them. A
      // subgroup here needs nothing from the ranks outside it.
      .def("perform_nocolor_split", [](const AllfoldBackend&, const py::object&) {})
      .def_property_readonly("options", &AllfoldBackend::getBackendOptions)
      // The rest is what programs expect of ProcessGroupGloo.
      .def("_set_default_timeout", &AllfoldBackend::setTimeout, py::arg("timeout"), without_gil)
      .def("get_error", &AllfoldBackend::getError, without_gil);

  module.def(
      "create",
      [](const AllfoldBackend::StorePtr& store, int rank, int size, Milliseconds timeout,
         const std::string& name) {
        return c10::make_intrusive<AllfoldBackend>(store, rank, size, timeout, name);
      },
      without_gil);
  module.def(
      "named_group",
      [](const AllfoldBackend::StorePtr& store, int rank, int size) {
        return c10::intrusive_ptr<c10d::ProcessGroup>(
            c10::make_intrusive<NamedGroup>(store, rank, size));
      },
      // A store that is written in Python loses its methods with its Python object.
      py::keep_alive<0, 1>());
  bind_hooks(module);
}
