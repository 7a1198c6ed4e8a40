// Allfold's allocator, and DLPack in both directions.
#include "allfold/memory.hpp"

#include <nanobind/stl/string.h>

#include <cstdint>
#include <memory>

#include "interpreter.hpp"

namespace allfold::python {
namespace {

// These three have the layout of the structures in DLPack's capsules.

struct DlTensor {
  void* data = nullptr;
  std::int32_t device_kind = 0;
  std::int32_t device_index = 0;
  std::int32_t dimensions = 0;
  std::uint8_t type_kind = 0;
  std::uint8_t type_bits = 0;
  std::uint16_t type_lanes = 1;
  std::int64_t* shape = nullptr;
  /// In elements. Null means that the tensor is contiguous.
  std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
};

/// Before DLPack 1.0.
struct DlUnversioned {
  static constexpr const char* capsule_name = "dltensor";

  DlTensor tensor;
  void* context = nullptr;
  void (*release)(DlUnversioned*) = nullptr;
};

struct DlVersioned {
  static constexpr const char* capsule_name = "dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context = nullptr;
  void (*release)(DlVersioned*) = nullptr;
  std::uint64_t flags = 0;
  DlTensor tensor;
};

/// Shared with the arrays made from it, whose owners may drop them without the GIL.
struct Memory {
  std::shared_ptr<void> bytes;

  explicit Memory(std::shared_ptr<void> allocated) : bytes(std::move(allocated)) {}
  Memory(Memory&&) = default;
  // Freeing GPU memory can wait for a kernel, which can wait for another thread's rank.
  ~Memory() {
    if (bytes) without_gil([this] { bytes.reset(); });
  }
};

Memory allocate_memory(std::size_t bytes, const std::string& device) {
  return Memory{{without_gil([&] { return allocate(bytes, Device::parse(device)); }), deallocate}};
}

void copy_memory(nb::handle to, nb::handle from, std::size_t bytes, nb::handle stream) {
  void* target = to_address(to);
  const void* source = to_address(from);
  const Stream on = to_address(stream);
  without_gil([&] { copy(target, source, bytes, on); });
}

template <class Managed>
nb::object to_capsule(const DlTensor& tensor, std::int64_t count, const Memory& memory) {
  struct ExportedTensor {
    Managed managed;
    std::shared_ptr<void> bytes;
    std::int64_t count;
    std::int64_t stride = 1;
  };
  auto* owned = new ExportedTensor{{}, memory.bytes, count};
  owned->managed.tensor = tensor;
  owned->managed.tensor.shape = &owned->count;
  owned->managed.tensor.strides = &owned->stride;
  owned->managed.context = owned;
  owned->managed.release = [](Managed* self) {
    delete static_cast<ExportedTensor*>(self->context);
  };
  // A consumer renames the capsule, and calls `release` itself.
  return nb::steal(PyCapsule_New(&owned->managed, Managed::capsule_name, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::capsule_name) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::capsule_name));
    unused->release(unused);
  }));
}

nb::object export_dlpack(const Memory& memory, nb::handle address, std::int64_t count,
                         const nb::tuple& type, const nb::tuple& device, bool versioned) {
  const DlTensor tensor{.data = to_address(address),
                        .device_kind = nb::cast<std::int32_t>(device[0]),
                        .device_index = nb::cast<std::int32_t>(device[1]),
                        .dimensions = 1,
                        .type_kind = nb::cast<std::uint8_t>(type[0]),
                        .type_bits = nb::cast<std::uint8_t>(type[1])};
  return versioned ? to_capsule<DlVersioned>(tensor, count, memory)
                   : to_capsule<DlUnversioned>(tensor, count, memory);
}

nb::object numbers(const std::int64_t* first, std::int32_t count) {
  nb::list all;
  for (std::int32_t i = 0; i < count; ++i) all.append(first[i]);
  return nb::tuple{all};
}

nb::tuple fields(const DlTensor& tensor, const nb::object& flags) {
  return nb::make_tuple(
      reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset,
      numbers(tensor.shape, tensor.dimensions),
      tensor.strides != nullptr ? numbers(tensor.strides, tensor.dimensions) : nb::none(),
      nb::make_tuple(tensor.type_kind, tensor.type_bits, tensor.type_lanes), flags);
}

template <class Managed>
const Managed* open(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::capsule_name) == 0) return nullptr;
  return static_cast<const Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule_name));
}

/// Leaves the capsule unconsumed, so it keeps the memory for as long as it lives.
nb::tuple read_dlpack(nb::handle capsule) {
  if (const auto* managed = open<DlUnversioned>(capsule)) {
    return fields(managed->tensor, nb::none());
  }
  const auto* managed = open<DlVersioned>(capsule);
  if (managed == nullptr || managed->major != 1) throw nb::value_error("not a DLPack 1 capsule");
  return fields(managed->tensor, nb::int_(managed->flags));
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def_static("allocate", allocate_memory)
      .def(
          "address",
          [](const Memory& memory) { return reinterpret_cast<std::uintptr_t>(memory.bytes.get()); })
      .def("export_dlpack", export_dlpack);
  module.def("copy", copy_memory).def("read_dlpack", read_dlpack);
}

}  // namespace allfold::python
