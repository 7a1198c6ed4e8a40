#include "comm/arguments.hpp"

#include <algorithm>
#include <cmath>

#include "numeric/scalar.hpp"

namespace allfold::comm {

void ArgumentChecks::length(Argument argument) const {
  const auto [data, count, type] = argument.buffer;
  const std::string flaw = flaw_in_length(data, count, size_of(type));
  if (!flaw.empty()) refuse(argument.name, " has ", count, " elements, ", flaw.c_str());
}

void ArgumentChecks::scalar(const ReduceOp::Scalar& scalar, Call& call) const {
  if (const auto* whole = std::get_if<std::int64_t>(&scalar)) {
    call.scalar = numeric::encode_scalar(call.type, *whole);
  } else if (const auto* address = std::get_if<const void*>(&scalar)) {
    buffer({"op's scalar", {*address, 1, call.type}});
    call.scalar_address = *address;
  } else if (const auto* real = std::get_if<double>(&scalar)) {
    if (is_floating(call.type)) {
      call.scalar = numeric::encode_scalar(call.type, *real);
    } else if (std::trunc(*real) == *real && *real >= -0x1p63 && *real < 0x1p63) {
      call.scalar = numeric::encode_scalar(call.type, static_cast<std::int64_t>(*real));
    } else {
      refuse("op's scalar is ", *real, ", but ", call.type, " needs a whole number of 64 bits");
    }
  } else {
    refuse("op is premul_sum with no scalar; make it with ReduceOp::premul_sum");
  }
}

void ArgumentChecks::parts(Parts parts) const {
  if (std::ssize(parts.counts) != size_)
    refuse("parts has ", parts.counts.size(), " counts, but there are ", size_, " ranks");
  std::int64_t total = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const int count = parts.counts[rank];
    if (count < 0) refuse("parts has ", count, " for rank ", rank, ", but a count is 0 or more");
    total += count;
  }
  if (total == 0 || total > Parts::most)
    refuse("parts adds up to ", total, ", but there must be 1 to ", Parts::most, " in all");
}

std::vector<Extent> ArgumentChecks::extents(const char* name, Pieces pieces,
                                            const Argument& whole) const {
  const auto check_length = [&](std::size_t length, const char* what) {
    if (length == static_cast<std::size_t>(size_)) return;
    refuse(name, " has ", length, what, ", but there are ", size_, " ranks");
  };
  const bool end_to_end = pieces.offsets.empty();
  check_length(pieces.counts.size(), " counts");
  if (!end_to_end) check_length(pieces.offsets.size(), " offsets");

  const std::size_t room = whole.buffer.count;
  std::vector<Extent> extents;
  or_resource_error([&] { extents.reserve(size_); });
  std::size_t end = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t count = pieces.counts[rank];
    // An empty piece is nowhere, whatever its offset says.
    const std::size_t offset = count == 0 ? 0 : end_to_end ? end : pieces.offsets[rank];
    if (offset > room || count > room - offset) {
      refuse(name, " has ", count, " elements at offset ", offset, " for rank ", rank,
             ", past the ", room, " of ", whole.name);
    }
    extents.push_back({offset, count});
    end += count;
  }
  if (end_to_end && end != room)
    refuse(name, " adds up to ", end, " elements, but ", whole.name, " has ", room);
  return extents;
}

void ArgumentChecks::disjoint(const char* name, const std::vector<Extent>& pieces) const {
  std::vector<Extent> extents = or_resource_error([&] { return pieces; });
  std::erase_if(extents, [](const Extent& extent) { return extent.count == 0; });
  std::ranges::sort(extents, {}, &Extent::offset);
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (extents[i].offset >= extents[i - 1].offset + extents[i - 1].count) continue;
    refuse(name, " has an overlap: ", extents[i - 1].count, " elements at offset ",
           extents[i - 1].offset, " reach into those at offset ", extents[i].offset);
  }
}

}  // namespace allfold::comm
