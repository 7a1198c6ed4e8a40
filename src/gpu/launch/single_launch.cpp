#include "gpu/launch/single_launch.hpp"

#include <algorithm>
#include <cstdint>

#include "plan/gpu_selector.hpp"
#include "util/math.hpp"

namespace allfold::gpu {
namespace {

using algorithms::OwnedRoute;
using protocol::ByteMove;

constexpr std::size_t most_blocks = std::size_t{1} << 20U;
/// A block counts its bytes in 32 bits.
constexpr std::size_t longest_share = std::size_t{1} << 30U;

/// How many bytes of each of `jobs` a block takes: `grain` while that leaves some of the GPU idle,
/// then more, so that starting blocks costs little. Multiprocessors that finish early take more.
std::size_t share_of(const Capacity& capacity, std::size_t longest, std::size_t jobs,
                     std::size_t grain) {
  const bool limited = capacity.block_limit > 0;
  const std::size_t most_grains = limited ? longest_share / grain : 8;
  const std::size_t blocks =
      limited ? capacity.block_limit : capacity.multiprocessors * blocks_per_multiprocessor;
  return grain * std::clamp<std::size_t>(divide_up(longest * jobs, blocks * grain), 1, most_grains);
}

std::uint64_t word(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// A collective, seen from all ranks at once.
class AllRanksCall {
 public:
  explicit AllRanksCall(std::span<const LaunchRequest> requests) : requests_(requests) {
    routes_.reserve(requests.size());
    for (int rank = 0; rank < ranks(); ++rank) routes_.emplace_back(call(rank), rank, ranks());
  }

  [[nodiscard]] std::size_t longest_piece() const { return routes_[0].get().bytes; }

  [[nodiscard]] bool pieces_agree() const {
    if (!has_pairwise_counts(call(0).kind)) return true;
    for (int from = 0; from < ranks(); ++from) {
      for (int to = 0; to < ranks(); ++to) {
        if (sent(from, to).bytes != received(from, to).bytes) return false;
      }
    }
    return true;
  }

  [[nodiscard]] std::vector<ByteMove> moves() const {
    std::vector<ByteMove> moves;
    for (int from = 0; from < ranks(); ++from) {
      for (int to = 0; to < ranks(); ++to) {
        moves.push_back({output(from, to), input(from, to), received(from, to).bytes});
      }
    }
    return moves;
  }

  void reduce(Launcher& launcher, const Capacity& capacity, std::uint64_t* counter) const {
    const Call& first = call(0);
    const bool to_all = is_among_all(first.kind);
    std::vector<std::uint64_t> words;
    words.reserve(Payload::capacity / sizeof words[0]);
    for (int rank = 0; rank < ranks(); ++rank) {
      words.insert(words.end(), {call(rank).scalar, word(call(rank).scalar_address)});
    }
    std::size_t longest = 0;
    unsigned jobs = 0;
    for (int to = 0; to < (to_all ? 1 : ranks()); ++to) {
      const std::size_t bytes = received(to, to).bytes;
      if (bytes == 0) continue;
      words.push_back(bytes);
      for (int from = 0; from < ranks(); ++from) words.push_back(word(input(from, to)));
      for (int i = 0; i < (to_all ? ranks() : 1); ++i) words.push_back(word(output(to, to + i)));
      longest = std::max(longest, bytes);
      ++jobs;
    }
    if (jobs == 0) return launch_moves(launcher, capacity, {}, counter);
    const std::size_t share = share_of(capacity, longest, jobs, block_vector_bytes);
    launcher.launch(
        reductions_kernel(), dim3(divide_up(longest, share), jobs), std::as_bytes(std::span{words}),
        Reductions{first.type, first.op, ranks(), to_all ? ranks() : 1}, share, counter);
  }

 private:
  [[nodiscard]] int ranks() const { return static_cast<int>(requests_.size()); }
  [[nodiscard]] const Call& call(int rank) const { return *requests_[rank].call; }
  [[nodiscard]] ByteRange sent(int from, int to) const { return routes_[from].get().sent_to(to); }
  [[nodiscard]] ByteRange received(int from, int to) const {
    return routes_[to].get().received_from(from);
  }
  [[nodiscard]] const std::byte* input(int from, int to) const {
    return call(from).input + sent(from, to).offset;
  }
  [[nodiscard]] std::byte* output(int from, int to) const {
    return call(to).output + received(from, to).offset;
  }

  std::span<const LaunchRequest> requests_;
  std::vector<OwnedRoute> routes_;
};

}  // namespace

bool try_single_launch(Launcher& launcher, std::span<const LaunchRequest> requests) {
  const GpuRank& rank = *requests[0].rank;
  const Call& first = *requests[0].call;
  const bool alone = requests.size() == 1;
  if (!alone && !rank.device_comm.topology.shared_addresses) return false;

  const bool exchanges = swaps_pieces(first.kind);
  const auto disagree = [&] {
    for (const LaunchRequest& request : requests) request.rank->has_disagreed = true;
    return false;
  };
  for (const LaunchRequest& request : requests) {
    if (request.call->signature != first.signature) return disagree();
  }
  for (const LaunchRequest& request : requests) {
    if (!alone && (request.rank->has_disagreed || (exchanges && request.call->in_place)))
      return false;
  }
  const AllRanksCall whole(requests);
  const plan::GpuCall call{first.kind, whole.longest_piece(), first.type, first.op};
  if (!alone &&
      !plan::select_single_launch(call, rank.device_comm.topology, rank.device_comm.forced))
    return false;
  if (!whole.pieces_agree()) return disagree();

  const Capacity capacity = rank.capacity_for(rank.size());
  std::uint64_t* const counter =
      launcher.is_captured() ? &rank.device_comm.at.scratch.progress(0).single_launch : nullptr;
  if (is_reduction(first.kind) && (!alone || first.op == Op::premul_sum)) {
    whole.reduce(launcher, capacity, counter);
  } else {
    launch_moves(launcher, capacity, whole.moves(), counter);
  }
  for (const LaunchRequest& request : requests) {
    request.rank->note_choice(plan::direct_choice(first.kind));
    if (counter == nullptr) ++request.rank->single_launch.collectives;
  }
  return true;
}

void launch_moves(Launcher& launcher, const Capacity& capacity, std::vector<ByteMove> moves,
                  std::uint64_t* counter) {
  std::erase_if(moves,
                [](const ByteMove& move) { return move.bytes == 0 || move.to == move.from; });
  if (moves.empty() && counter == nullptr) return;
  if (moves.empty()) moves.push_back({});
  const std::size_t longest = std::ranges::max(moves, {}, &ByteMove::bytes).bytes;
  // Every move gets as many blocks as the longest needs, which must not go to millions.
  const std::size_t most_each = std::max<std::size_t>(most_blocks / moves.size(), 1);
  const std::size_t share =
      std::clamp(round_up(divide_up(longest, most_each), block_copy_bytes),
                 share_of(capacity, longest, moves.size(), block_copy_bytes), longest_share);
  launcher.launch(moves_kernel(),
                  std::max<std::size_t>(divide_up(longest, share), 1) * moves.size(),
                  std::as_bytes(std::span{moves}), static_cast<int>(moves.size()), share, counter);
}

}  // namespace allfold::gpu
