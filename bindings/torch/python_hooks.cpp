#include "python_hooks.hpp"

#include <pybind11/stl.h>

#include "allfold/memory.hpp"
#include "backend.hpp"

namespace allfold::pytorch {
namespace {

namespace py = pybind11;

/// What Python keeps with a future.
struct Collective {
  c10::weak_intrusive_ptr<CollectiveWork> work;
  std::weak_ptr<CollectiveQueue> queue;
  Owner owner;
  c10::Device device;
};

/// Never destroyed, since that would need the GIL after Python has ended.
const py::function& keep_for_ever(py::function function) {
  return *new py::function(std::move(function));
}

void bind_reservations(py::module_& module) {
  py::class_<Collective>(module, "Collective")
      .def("let_go_first",
           [](const Collective& collective) {
             const auto work = collective.work.lock();
             if (work && collective.owner.is_this_process()) work->let_go_first();
           })
      .def_property_readonly("gpus", [](const Collective& collective) {
        const c10::Device device = collective.device;
        return device.is_cpu() ? std::vector<int>{} : std::vector<int>{device.index()};
      });
  py::class_<CollectiveWork, c10::intrusive_ptr<CollectiveWork>, c10d::Work>(module, "Work")
      .def("_collective", [](const c10::intrusive_ptr<CollectiveWork>& work) {
        return Collective{c10::weak_intrusive_ptr(work), work->queue(), work->owner(),
                          work->device()};
      });
  py::class_<Reservation, std::shared_ptr<Reservation>>(module, "Reservation")
      .def(py::init([](const std::vector<const Collective*>& collectives) {
        std::vector<std::weak_ptr<CollectiveQueue>> homes;
        for (const Collective* collective : collectives) {
          if (collective->owner.is_this_process()) homes.push_back(collective->queue);
        }
        return std::make_shared<Reservation>(std::move(homes));
      }))
      .def("let_go_first", &Reservation::let_go_first)
      .def("__enter__", &Reservation::enter)
      .def("__exit__", [](Reservation& reservation, const py::args&) {
        reservation.leave(Reservation::Then::return_at_once);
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
    Allocator::on_gpu = [&allocate = keep_for_ever(std::move(function))](std::int64_t bytes,
                                                                         int device) {
      const py::gil_scoped_acquire gil;
      const py::object tensor = allocate(bytes, device);
      auto* const body = reinterpret_cast<c10::TensorImpl*>(tensor.attr("_cdata").cast<size_t>());
      return at::Tensor(
          c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(body));
    };
  });
}

/// The type and the shape of each.
py::list to_python(const RecordedTensors& tensors) {
  py::list all;
  for (const std::int64_t* next = tensors.numbers.begin(); next != tensors.numbers.end();) {
    const char* const type = c10::toString(static_cast<c10::ScalarType>(next[0]));
    const std::vector<std::int64_t> shape(next + 2, next + 2 + next[1]);
    all.append(py::make_tuple(type, shape));
    next += 2 + shape.size();
  }
  return all;
}

void bind_flight_recorder(py::module_& module) {
  module.def("start_flight_recorder", &start_flight_recorder);
  module.def("recorded_calls", [] {
    using namespace py::literals;
    py::list all;
    for (const RecordedCall& call : recorded_calls()) {
      all.append(py::dict(
          "id"_a = call.id, "group_id"_a = call.group->id,
          "group"_a = py::make_tuple(call.group->name, call.group->description),
          "sequence_number"_a = call.sequence_number,
          "title"_a = c10::str(call.backend, ":", call.name), "inputs"_a = to_python(call.inputs),
          "outputs"_a = to_python(call.outputs), "time_created_ns"_a = call.time_created_ns,
          "timeout_ms"_a = call.timeout.count(), "thread"_a = call.thread,
          "is_finished"_a = call.is_finished));
    }
    return all;
  });
}

}  // namespace

void bind_hooks(py::module_& module) {
  bind_reservations(module);
  bind_gpu_memory(module);
  bind_flight_recorder(module);
  module.def("prepare_for_exit", [] {
    const py::gil_scoped_release without_gil;
    prepare_for_exit();
    Gpu::end_calls_for_exit();
  });
  module.def("set_ending_check", [](py::function function) {
    Backend::is_program_ending = [&check = keep_for_ever(std::move(function))] {
      const py::gil_scoped_acquire gil;
      return check().cast<bool>();
    };
  });
}

}  // namespace allfold::pytorch
