// The names of the public enumerations and of devices.
#include <array>

#include "allfold/error.hpp"
#include "allfold/options.hpp"
#include "allfold/types.hpp"
#include "util/text.hpp"

namespace allfold {

std::string_view name(DataType type) {
  static constexpr std::array names{"bool",        "int8",    "uint8",    "int16",   "uint16",
                                    "int32",       "uint32",  "int64",    "uint64",  "float8_e4m3",
                                    "float8_e5m2", "float16", "bfloat16", "float32", "float64"};
  return name_in(names, type);
}

std::string_view name(Op op) {
  static constexpr std::array names{"sum",        "prod",    "min",    "max",    "avg",
                                    "premul_sum", "bit_and", "bit_or", "bit_xor"};
  return name_in(names, op);
}

std::string_view name(Algorithm algorithm) {
  static constexpr std::array names{"automatic", "one_shot",          "two_shot",
                                    "general",   "multimem_one_shot", "multimem_two_shot"};
  return name_in(names, algorithm);
}

std::string_view name(Protocol protocol) {
  static constexpr std::array names{"automatic", "ll", "simple", "direct", "ll128"};
  return name_in(names, protocol);
}

std::string_view name(InstructionSet instruction_set) {
  static constexpr std::array names{"automatic", "portable", "avx2", "avx512"};
  return name_in(names, instruction_set);
}

Device Device::cuda(int index) {
  if (index < 0)
    throw InvalidArgumentError(concat("device index is ", index, "; GPUs count from 0"));
  return Device{index};
}

std::string name(Device device) {
  return device.is_cpu() ? "cpu" : concat("cuda:", device.index());
}

}  // namespace allfold
