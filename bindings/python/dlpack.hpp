// The layout of the structures in DLPack's capsules.
#pragma once

#include <cstdint>

namespace allfold::python::dlpack {

struct Tensor {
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
struct Unversioned {
  static constexpr const char* capsule_name = "dltensor";

  Tensor tensor;
  void* context = nullptr;
  void (*release)(Unversioned*) = nullptr;
};

struct Versioned {
  static constexpr const char* capsule_name = "dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context = nullptr;
  void (*release)(Versioned*) = nullptr;
  std::uint64_t flags = 0;
  Tensor tensor;
};

}  // namespace allfold::python::dlpack
