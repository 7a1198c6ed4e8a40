// The ranks gather a digest of each one's buffer. Only if those differ do they compare its blocks.
#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "allfold/communicator.hpp"
#include "comm/group.hpp"
#include "comm/memory.hpp"
#include "comm/state.hpp"
#include "gpu/runtime/backend.hpp"
#include "numeric/inspection.hpp"

namespace allfold {
namespace comm {
namespace {

constexpr std::size_t most_blocks = 1024;
constexpr std::size_t shortest_block = 1024;

using Words = std::vector<std::uint64_t>;

struct BufferDigest {
  static constexpr std::size_t words = 3;

  auto operator<=>(const BufferDigest&) const = default;
  [[nodiscard]] std::string shape() const {
    return concat(count, " × ", static_cast<DataType>(type));
  }

  std::uint64_t count;
  std::uint64_t type;
  std::uint64_t digest;
};

/// Digests a buffer on a communicator's device, and moves words between its ranks.
class DigestExchange {
 public:
  DigestExchange(Communicator& comm, CommunicatorState& state, Stream stream)
      : comm_(comm),
        stream_(stream),
        memory_(reinterpret_cast<std::uint64_t*>(state.digest_memory(
            std::max(most_blocks, BufferDigest::words * comm.size()) * sizeof(std::uint64_t)))) {}

  Words digest_blocks(const numeric::DigestedBuffer& buffer) {
    if (comm_.device().is_cuda()) {
      gpu::digest_blocks(buffer, memory_, comm_.device().index(), stream_);
      return fetch(buffer.blocks());
    }
    Words digests;
    for (std::size_t at = 0; at < buffer.bytes; at += buffer.block_bytes)
      digests.push_back(digest_of(buffer, at, at + buffer.block_bytes, buffer.word_bytes));
    return digests;
  }

  Words all_gather(const Words& own) {
    std::uint64_t* const piece = memory_ + comm_.rank() * own.size();
    const std::size_t count = comm_.size() * own.size();
    copy(piece, own.data(), own.size());
    comm_.all_gather({piece, own.size()}, {memory_, count}, stream_);
    comm_.synchronize();
    return fetch(count);
  }

  /// The result has `most_blocks`.
  Words broadcast(Words digests, int root) {
    digests.resize(most_blocks);
    copy(memory_, digests.data(), most_blocks);
    comm_.broadcast({memory_, most_blocks}, root, stream_);
    comm_.synchronize();
    return fetch(most_blocks);
  }

 private:
  void copy(std::uint64_t* to, const std::uint64_t* from, std::size_t count) const {
    if (count == 0) return;
    if (comm_.device().is_cuda()) return gpu::copy(to, from, count * sizeof *to, stream_);
    std::memcpy(to, from, count * sizeof *to);
  }

  [[nodiscard]] Words fetch(std::size_t count) const {
    Words words(count);
    copy(words.data(), memory_, count);
    return words;
  }

  Communicator& comm_;
  Stream stream_;
  std::uint64_t* memory_;
};

struct Majority {
  /// The first rank of the largest set of equal buffers.
  int rank;
  /// Whether they are more than half.
  bool is_clear;
};

Majority find_majority(std::span<const BufferDigest> all) {
  std::map<BufferDigest, int> counts;
  for (const BufferDigest& each : all) ++counts[each];
  const auto count_of = [&](const BufferDigest& each) { return counts[each]; };
  const auto first = std::ranges::max_element(all, {}, count_of);
  return {static_cast<int>(first - all.begin()), 2 * count_of(*first) > std::ssize(all)};
}

/// `first_blocks` has, by rank, the first block that differs from the majority's.
DivergenceError divergence(std::span<const BufferDigest> all, Majority majority,
                           const Words& first_blocks, std::size_t block_bytes, std::uint64_t call) {
  constexpr std::size_t most_described = 8;
  const BufferDigest& usual = all[majority.rank];
  const std::string others = majority.is_clear ? "the majority" : concat("rank ", majority.rank);
  std::string text = concat("call ", call, ", check_equal(", usual.shape(),
                            "): ", majority.is_clear ? "" : "there is no majority; ");
  std::vector<int> ranks;
  std::size_t differing = 0;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const bool differs = all[rank] != usual;
    if (differs || !majority.is_clear) ranks.push_back(rank);
    if (!differs || ++differing > most_described) continue;
    text += concat(differing == 1 ? "" : "; ", "rank ", rank, " differs from ", others);
    if (all[rank].shape() != usual.shape()) {
      text += concat(" in that it passed ", all[rank].shape());
      continue;
    }
    const std::size_t length = block_bytes / size_of(static_cast<DataType>(usual.type));
    const std::size_t first = first_blocks[rank] * length;
    text += concat(", first in the block of elements ", first, " to ",
                   std::min<std::size_t>(first + length, usual.count) - 1);
  }
  if (differing > most_described) text += concat("; ", differing, " ranks differ in all");
  return DivergenceError(text, std::move(ranks), call);
}

std::size_t block_bytes_for(std::size_t bytes) {
  return std::max(shortest_block, std::bit_ceil(divide_up(bytes, most_blocks)));
}

void compare_buffers(Communicator& comm, CommunicatorState& state, ConstBuffer buffer,
                     Stream stream) {
  const Argument argument{"buffer", buffer};
  ArgumentChecks("check_equal", CallKind::all_gather, comm.size()).buffer(argument);
  state.check_buffer("check_equal", argument, &stream);
  // A failed call may be holding the stream, until the program has heard of it.
  comm.synchronize();

  DigestExchange exchange(comm, state, stream);
  const Words blocks = exchange.digest_blocks({static_cast<const std::byte*>(buffer.data),
                                               buffer.bytes(), block_bytes_for(buffer.bytes())});
  std::uint64_t digest = 0;
  for (const std::uint64_t block : blocks) digest = mix_into(digest, block);
  const Words words =
      exchange.all_gather({buffer.count, static_cast<std::uint64_t>(buffer.type), digest});
  std::vector<BufferDigest> all(comm.size());
  std::memcpy(all.data(), words.data(), all.size() * sizeof all[0]);
  if (std::ranges::count(all, all[0]) == comm.size()) return;

  const std::uint64_t call = state.monitor().latest_call().number;
  const Majority majority = find_majority(all);
  const Words usual = exchange.broadcast(blocks, majority.rank);
  const std::uint64_t first = std::ranges::mismatch(blocks, usual).in1 - blocks.begin();
  const BufferDigest& shape = all[majority.rank];
  const std::size_t bytes = shape.count * size_of(static_cast<DataType>(shape.type));
  state.named(divergence(all, majority, exchange.all_gather({first}), block_bytes_for(bytes), call))
      .raise();
}

}  // namespace

std::byte* CommunicatorState::digest_memory(std::size_t bytes) {
  const CallLock call_lock(*this);
  if (!digest_memory_ && options_.device->is_cuda()) {
    digest_memory_ = gpu::allocate_scratch(bytes, options_.device->index());
  } else if (!digest_memory_) {
    digest_memory_ = {new std::byte[bytes], std::default_delete<std::byte[]>{}};
  }
  return digest_memory_.get();
}

}  // namespace comm

void Communicator::check_equal(ConstBuffer buffer, Stream stream) {
  if (group_depth() > 0)
    throw UsageError("check_equal: it waits for its result, so it cannot be in a group");
  if (device().is_cuda() && gpu::is_capturing(device().index(), stream))
    throw UsageError("check_equal: it waits for its result, so it cannot be captured in a graph");
  comm::or_resource_error([&] { comm::compare_buffers(*this, state(), buffer, stream); });
}

}  // namespace allfold
