// How enumerations, devices and calls are shown to the user.
#include <array>

#include "allfold/error.hpp"
#include "allfold/options.hpp"
#include "allfold/types.hpp"
#include "core/signature.hpp"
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
  static constexpr std::array names{"automatic", "portable", "avx2", "avx512", "neon"};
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

std::string describe(const Signature& signature) {
  const CallKind kind = signature.kind();
  const Flow flow = row_of(kind).flow;
  if (flow == Flow::none) return concat(kind, "()");
  if (kind == CallKind::all_reduce_rms_norm) return describe_fused_norm(signature);
  std::string text = has_pairwise_counts(kind)
                         ? concat("uneven pieces of ", signature.type())
                         : concat(signature.elements(), " × ", signature.type());
  if (is_uneven(kind) && !has_pairwise_counts(kind)) {
    text += " in uneven pieces";
    if (!signature.has_parts()) text += concat(" with checksum ", signature.detail() % 1'000'000);
  }
  if (is_reduction(kind)) text += concat(", ", signature.op());
  if (signature.has_parts()) text += describe_parts(signature);
  if (is_to_root(kind) || is_from_root(kind))
    text += concat(", root ", signature.detail() % max_ranks);
  if (flow == Flow::to_peer) text += concat(", to rank ", signature.detail());
  if (flow == Flow::from_peer) text += concat(", from rank ", signature.detail());
  return concat(kind, "(", text, ")");
}

}  // namespace allfold
