// Element types, operators, devices and streams.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "allfold/export.hpp"

namespace allfold {

enum class DataType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float8_e4m3,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
};

inline constexpr std::array all_data_types{
    DataType::boolean,  DataType::int8,        DataType::uint8,       DataType::int16,
    DataType::uint16,   DataType::int32,       DataType::uint32,      DataType::int64,
    DataType::uint64,   DataType::float8_e4m3, DataType::float8_e5m2, DataType::float16,
    DataType::bfloat16, DataType::float32,     DataType::float64};

enum class Op : std::uint8_t { sum, prod, min, max, avg, premul_sum, bit_and, bit_or, bit_xor };

inline constexpr std::array all_ops{Op::sum,        Op::prod,    Op::min,    Op::max,    Op::avg,
                                    Op::premul_sum, Op::bit_and, Op::bit_or, Op::bit_xor};

/// Bytes in one element.
constexpr std::size_t size_of(DataType type) {
  switch (type) {
    case DataType::int16:
    case DataType::uint16:
    case DataType::float16:
    case DataType::bfloat16: return 2;
    case DataType::int32:
    case DataType::uint32:
    case DataType::float32: return 4;
    case DataType::int64:
    case DataType::uint64:
    case DataType::float64: return 8;
    default: return 1;
  }
}

constexpr bool is_floating(DataType type) {
  return type >= DataType::float8_e4m3 && type <= DataType::float64;
}

/// Whether `op` is defined on `type`. Every back end and binding defers to this.
constexpr bool supports(DataType type, Op op) {
  if (type > DataType::float64) return false;
  switch (op) {
    case Op::sum:
    case Op::prod:
    case Op::min:
    case Op::max: return true;
    case Op::avg:
    case Op::premul_sum: return type != DataType::boolean;
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor: return !is_floating(type);
  }
  return false;
}

/// The enumerator's own name, except that `DataType::boolean` is "bool".
ALLFOLD_API std::string_view name(DataType type);
ALLFOLD_API std::string_view name(Op op);

/// Where a communicator's buffers live: host memory, or one GPU's.
class Device {
 public:
  static constexpr Device cpu() { return Device{-1}; }
  /// `index` counts the GPUs visible to this process, as CUDA does. Throws if it is negative.
  ALLFOLD_API static Device cuda(int index);
  /// Reads "cpu", "cuda" (the current GPU) or "cuda:1".
  ALLFOLD_API static Device parse(std::string_view text);

  [[nodiscard]] constexpr bool is_cpu() const { return index_ < 0; }
  [[nodiscard]] constexpr bool is_cuda() const { return index_ >= 0; }
  /// The GPU's index; -1 for the CPU.
  [[nodiscard]] constexpr int index() const { return index_; }
  constexpr bool operator==(const Device&) const = default;

 private:
  constexpr explicit Device(int index) : index_(index) {}
  int index_;
};

/// "cpu" or "cuda:1".
ALLFOLD_API std::string name(Device device);

/// A `cudaStream_t`, which converts to it. The default is CUDA's legacy default stream.
/// CPU communicators ignore it.
struct Stream {
  constexpr Stream() = default;
  constexpr Stream(void* cuda_stream) : handle(cuda_stream) {}
  constexpr bool operator==(const Stream&) const = default;

  void* handle = nullptr;
};

}  // namespace allfold
