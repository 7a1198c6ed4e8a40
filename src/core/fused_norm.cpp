// The signature of an all-reduce with RMSNorm, and how it is shown.
#include "core/fused_norm.hpp"

#include <array>
#include <bit>
#include <charconv>

#include "core/parts.hpp"
#include "core/signature.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

/// A call with parts has the last, whatever its offset is.
enum class OffsetClass : std::uint8_t { zero, one, other, with_parts };

// Where the fields lie in `Signature::count`, above the rows.
constexpr unsigned residual_shift = std::bit_width(most_fused_rows);
constexpr unsigned quantization_shift = residual_shift + 1;
constexpr unsigned offset_shift = quantization_shift + 2;
constexpr unsigned digest_shift = offset_shift + 2;

std::uint64_t bits_of(float number) { return std::bit_cast<std::uint32_t>(number); }

/// With the fewest digits that tell it from every other float32.
std::string format_exactly(float number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

}  // namespace

Signature signature_of(const FusedNorm& norm, DataType type, const CallParts* parts) {
  const std::uint64_t offset = bits_of(norm.weight_offset);
  const OffsetClass offset_class = parts != nullptr       ? OffsetClass::with_parts
                                   : offset == 0          ? OffsetClass::zero
                                   : offset == bits_of(1) ? OffsetClass::one
                                                          : OffsetClass::other;
  const bool has_scale = norm.quantization == Quantization::scale_given;
  std::uint64_t digest = mix_into(mix_into(mix_into(0, bits_of(norm.eps)), offset),
                                  has_scale ? bits_of(norm.scale) : 0);
  if (parts != nullptr)
    digest = mix_into(mix_into(digest, parts->dealing.checksum()), static_cast<int>(norm.type));
  return Signature::make(CallKind::all_reduce_rms_norm, type, Op::sum,
                         (norm.row_length - 1) | bits_of(norm.eps) << 16U,
                         norm.rows | std::uint64_t{norm.has_residual} << residual_shift |
                             static_cast<std::uint64_t>(norm.quantization) << quantization_shift |
                             static_cast<std::uint64_t>(offset_class) << offset_shift |
                             digest >> digest_shift << digest_shift);
}

std::string describe_fused_norm(const Signature& signature) {
  static constexpr std::array offsets{"", ", weight_offset 1", ", weight_offset not 0 or 1",
                                      ", in parts"};
  static constexpr std::array outputs{
      "", ", float8 with a scale", ", float8 with a scale in memory", ", float8 with row_scales"};
  const std::uint64_t count = signature.count;
  const auto quantization = static_cast<Quantization>(count >> quantization_shift & 3U);
  const auto offset = static_cast<OffsetClass>(count >> offset_shift & 3U);
  const auto eps = std::bit_cast<float>(static_cast<std::uint32_t>(signature.detail() >> 16U));
  std::string text = concat(count & most_fused_rows, " × ", (signature.detail() & 0xFFFFU) + 1,
                            " × ", signature.type(), ", eps ", format_exactly(eps),
                            (count >> residual_shift & 1U) != 0 ? ", residual" : ", no residual",
                            name_in(offsets, offset), name_in(outputs, quantization));
  if (offset == OffsetClass::with_parts) {
    text += concat(", checksum of parts, the weight's type, weight_offset and scale ",
                   count >> digest_shift);
  } else if (offset == OffsetClass::other || quantization == Quantization::scale_given) {
    text += concat(", checksum of weight_offset and scale ", count >> digest_shift);
  }
  return concat(signature.kind(), "(", text, ")");
}

}  // namespace allfold
