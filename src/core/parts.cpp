#include "core/parts.hpp"

#include <bit>
#include <numeric>

#include "core/signature.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

// Where the fields lie in `Signature::detail`, above the root, and in `Signature::count`.
constexpr unsigned output_type_shift = 12;
constexpr unsigned parts_shift = output_type_shift + 4;
constexpr unsigned checksum_shift = parts_shift + 13;
constexpr unsigned count_bits = 48;

}  // namespace

Dealing::Dealing(std::span<const int> counts, DataType type, Op op) {
  const int total = std::reduce(counts.begin(), counts.end());
  subtrees_.reserve(counts.size());
  int at = 0;
  for (int rank = 0; rank < std::ssize(counts); ++rank) {
    checksum_ = mix_into(checksum_, counts[rank]);
    std::uint32_t offset = 0;
    for (const int end = at + counts[rank]; at < end; at += subtrees_.back().parts) {
      int size = at == 0 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(total))) : at & -at;
      while (std::min(at + size, total) > end) size /= 2;
      const int parts = std::min(size, total - at);
      // Only a rank knows its own scalar.
      const bool partial = parts > 1 || op == Op::premul_sum;
      const int merges = merges_after(at + parts - 1, total) - merges_after(parts - 1, parts);
      subtrees_.push_back({at, parts, rank, merges, partial, offset});
      offset += size_of(partial ? partial_type(type, op) : type);
    }
    most_bytes_ = std::max<std::size_t>(most_bytes_, offset);
  }
}

bool Dealing::is_regular() const {
  const auto count = static_cast<int>(subtrees_.size());
  for (int index = 0; index < count; ++index) {
    const Subtree& each = subtrees_[index];
    if (each.rank != index || each.partial != subtrees_[0].partial ||
        each.merges != merges_after(index, count))
      return false;
  }
  return true;
}

std::span<const Subtree> Dealing::of_rank(int rank) const {
  return {std::ranges::lower_bound(subtrees_, rank, {}, &Subtree::rank),
          std::ranges::upper_bound(subtrees_, rank, {}, &Subtree::rank)};
}

std::span<const Subtree> Dealing::below(int first, int parts) const {
  return {std::ranges::lower_bound(subtrees_, first, {}, &Subtree::first),
          std::ranges::lower_bound(subtrees_, first + parts, {}, &Subtree::first)};
}

Signature signature_with_parts(Signature plain, const CallParts& parts) {
  const bool has_root = is_to_root(plain.kind());
  const std::uint64_t checksum = mix_into(parts.dealing.checksum(), has_root ? 0 : plain.detail());
  const auto output_type = static_cast<std::uint64_t>(has_root ? plain.type() : parts.output_type);
  const std::uint64_t total = parts.dealing.parts();
  return Signature::make(plain.kind(), plain.type(), plain.op(),
                         (has_root ? plain.detail() : 0) | output_type << output_type_shift |
                             total << parts_shift | checksum << checksum_shift,
                         plain.count | (checksum >> count_bits | 0x8000U) << count_bits);
}

std::string describe_parts(const Signature& signature) {
  const std::uint64_t detail = signature.detail();
  const auto output_type = static_cast<DataType>(detail >> output_type_shift & 0xFU);
  const std::uint64_t parts = detail % (1U << checksum_shift) >> parts_shift;
  return concat(output_type == signature.type() ? "" : concat(", to ", output_type), ", ", parts,
                parts == 1 ? " part" : " parts", " dealt with checksum ", detail >> checksum_shift);
}

}  // namespace allfold
