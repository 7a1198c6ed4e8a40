#include "core/non_finite.hpp"

#include <algorithm>

#include "util/text.hpp"

namespace allfold {
namespace {

/// The extents of one part, or of an input that is not in parts, in ascending order.
std::vector<Extent> extents_of_input(const Call& call, int ranks) {
  if (!call.uneven) return {{0, call.count * (scatters(call.kind) ? ranks : 1)}};
  std::vector<Extent> extents = call.uneven->input;
  std::ranges::sort(extents, {}, &Extent::offset);
  return extents;
}

}  // namespace

bool reduces_floats(const Call& call) { return is_reduction(call.kind) && is_floating(call.type); }

std::vector<ScannedRun> runs_of_input(const Call& call, int rank, int ranks) {
  const std::vector<Extent> extents = extents_of_input(call, ranks);
  std::vector<ScannedRun> runs;
  const auto add_buffer = [&](std::size_t start, std::size_t first, DataType type) {
    for (const auto [offset, count] : extents) {
      if (count == 0) continue;
      const ScannedRun run{call.input + start + offset * size_of(type), count, first + offset,
                           type};
      ScannedRun* const last = runs.empty() ? nullptr : &runs.back();
      if (last != nullptr && last->type == type && last->first + last->count == run.first &&
          last->data + last->count * size_of(type) == run.data) {
        last->count += count;
      } else {
        runs.push_back(run);
      }
    }
  };
  if (!call.parts) {
    add_buffer(0, 0, call.type);
    return runs;
  }
  const CallParts& parts = *call.parts;
  for (const Subtree& subtree : parts.dealing.of_rank(rank)) {
    const bool is_partial = parts.is_folded && subtree.partial;
    for (int index = 0; index < parts.buffers_of(subtree); ++index) {
      const std::size_t start = (parts.buffer_of(subtree) + index) * parts.stride;
      add_buffer(start, parts.is_folded ? 0 : start / size_of(call.type),
                 is_partial ? partial_type(call.type, call.op) : call.type);
    }
  }
  return runs;
}

std::string NonFiniteElement::describe() const {
  const std::uint64_t value = bits % 4;
  return concat(value == nan        ? "a NaN"
                : value == infinity ? "an infinity"
                                    : "a negative infinity",
                " at element ", ~bits >> 2U);
}

}  // namespace allfold
