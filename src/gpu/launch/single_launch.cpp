// Calls whose ranks are all in one launch. One kernel does the work of all on their own buffers, so
// it needs no scratch memory and never waits.
#include <algorithm>
#include <cstdint>

#include "gpu/launch/enqueue.hpp"
#include "plan/gpu_selector.hpp"
#include "util/math.hpp"

namespace allfold::gpu {
namespace {

using algorithms::OwnedRoute;
using protocol::ByteMove;

constexpr std::size_t most_blocks = std::size_t{1} << 20U;
/// A block counts its bytes in 32 bits.
constexpr std::size_t longest_share = std::size_t{1} << 30U;

/// How many bytes of each of `pieces` a block takes: `grain` while that leaves some of the GPU
/// idle, then more, so that starting blocks costs little. Multiprocessors that finish early take
/// more.
std::size_t share_of(const Capacity& capacity, std::size_t longest, std::size_t pieces,
                     std::size_t grain) {
  const bool limited = capacity.block_limit > 0;
  const std::size_t most_grains = limited ? longest_share / grain : 8;
  const std::size_t blocks =
      limited ? capacity.block_limit : capacity.multiprocessors * blocks_per_multiprocessor;
  return grain *
         std::clamp<std::size_t>(divide_up(longest * pieces, blocks * grain), 1, most_grains);
}

std::uint64_t word(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// A collective, seen from all ranks at once. It takes one call of each, in rank order.
class AllRanksCall {
 public:
  explicit AllRanksCall(std::span<const LaunchRequest> requests) : requests_(requests) {
    routes_.reserve(requests.size());
    for (int rank = 0; rank < ranks(); ++rank) routes_.emplace_back(call(rank), rank, ranks());
  }

  [[nodiscard]] bool ranks_agree() const {
    for (int rank = 1; rank < ranks(); ++rank) {
      if (call(rank).signature != call(0).signature) return false;
    }
    if (!has_pairwise_counts(call(0).kind)) return true;
    for (int from = 0; from < ranks(); ++from) {
      for (int to = 0; to < ranks(); ++to) {
        if (sent(from, to).bytes != received(from, to).bytes) return false;
      }
    }
    return true;
  }

  /// For ranks that agree.
  [[nodiscard]] plan::GpuSelection select() const {
    plan::LaunchFacts facts{.has_all_ranks = call(0).parts == nullptr};
    for (const LaunchRequest& request : requests_) {
      // Only a kernel on each rank would notice that an earlier call has failed.
      if (request.rank->has_disagreed && ranks() > 1) facts.has_all_ranks = false;
      facts.in_place |= request.call->in_place;
    }
    const algorithms::DeviceComm& comm = requests_[0].rank->device_comm;
    return plan::select_gpu({call(0).kind, routes_[0].get().bytes, call(0).type, call(0).op},
                            comm.topology, comm.forced, facts);
  }

  void launch(Launcher& launcher, const plan::GpuSelection& selection) const {
    const GpuRank& first = *requests_[0].rank;
    const Capacity capacity = first.capacity_for(ranks());
    // The host does not see a graph's replays, so there the kernel counts the call.
    const protocol::LaunchCount count{&first.device_comm.at.scratch.progress(0).single_launch,
                                      launcher.is_captured() ? call(0).bytes + 1 : 0};
    if (call(0).norm) {
      launch_norm_for_all(launcher, requests_, count);
    } else if (selection.kernel == plan::GpuKernel::single_launch_reduce) {
      reduce(launcher, capacity, count);
    } else {
      launch_moves(launcher, capacity, moves(), count);
    }
    for (const LaunchRequest& request : requests_) {
      request.rank->note_choice(selection.choice);
      if (!launcher.is_captured()) ++request.rank->single_launch.collectives;
    }
  }

 private:
  [[nodiscard]] std::vector<ByteMove> moves() const {
    std::vector<ByteMove> moves;
    for (int from = 0; from < ranks(); ++from) {
      for (int to = 0; to < ranks(); ++to) {
        moves.push_back({output(from, to), input(from, to), received(from, to).bytes});
      }
    }
    return moves;
  }

  void reduce(Launcher& launcher, const Capacity& capacity, protocol::LaunchCount count) const {
    const Call& first = call(0);
    const bool to_all = is_among_all(first.kind) && !scatters(first.kind);
    std::vector<std::uint64_t> words;
    words.reserve(Payload::capacity / sizeof words[0]);
    for (int rank = 0; rank < ranks(); ++rank) {
      words.insert(words.end(), {call(rank).scalar, word(call(rank).scalar_address)});
    }
    std::size_t longest = 0;
    unsigned pieces = 0;
    for (int to = 0; to < (to_all ? 1 : ranks()); ++to) {
      const std::size_t bytes = received(to, to).bytes;
      if (bytes == 0) continue;
      words.push_back(bytes);
      for (int from = 0; from < ranks(); ++from) words.push_back(word(input(from, to)));
      for (int i = 0; i < (to_all ? ranks() : 1); ++i) words.push_back(word(output(to, to + i)));
      longest = std::max(longest, bytes);
      ++pieces;
    }
    if (pieces == 0) return launch_moves(launcher, capacity, {}, count);
    const std::size_t share = share_of(capacity, longest, pieces, block_vector_bytes);
    launcher.launch(reductions_kernel(), dim3(divide_up(longest, share), pieces),
                    std::as_bytes(std::span{words}),
                    Reductions{first.type, first.op, ranks(), to_all ? ranks() : 1}, share, count);
  }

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

LaunchBatch launch_complete_collectives(Launcher& launcher, LaunchBatch batch) {
  std::ranges::sort(batch, {}, [](const LaunchRequest& request) {
    return std::pair{request.rank->communicator(), request.rank->index()};
  });
  LaunchBatch left;
  for (auto first = batch.begin(), last = first; first != batch.end(); first = last) {
    last = std::find_if(first, batch.end(), [&](const LaunchRequest& request) {
      return request.rank->communicator() != first->rank->communicator();
    });
    if (last - first == first->rank->size() && first->rank->remote == nullptr) {
      const AllRanksCall call({first, last});
      if (!call.ranks_agree()) {
        for (auto request = first; request != last; ++request) request->rank->has_disagreed = true;
      } else if (const plan::GpuSelection selection = call.select();
                 plan::is_single_launch(selection.kernel)) {
        call.launch(launcher, selection);
        continue;
      }
    }
    left.insert(left.end(), first, last);
  }
  return left;
}

void launch_moves(Launcher& launcher, const Capacity& capacity, std::vector<ByteMove> moves,
                  protocol::LaunchCount count) {
  std::erase_if(moves,
                [](const ByteMove& move) { return move.bytes == 0 || move.to == move.from; });
  if (moves.empty() && count.weight == 0) return;
  if (moves.empty()) moves.push_back({});
  const std::size_t longest = std::ranges::max(moves, {}, &ByteMove::bytes).bytes;
  // Every move gets as many blocks as the longest needs, which must not go to millions.
  const std::size_t most_each = std::max<std::size_t>(most_blocks / moves.size(), 1);
  const std::size_t share =
      std::clamp(round_up(divide_up(longest, most_each), block_copy_bytes),
                 share_of(capacity, longest, moves.size(), block_copy_bytes), longest_share);
  launcher.launch(moves_kernel(),
                  std::max<std::size_t>(divide_up(longest, share), 1) * moves.size(),
                  std::as_bytes(std::span{moves}), static_cast<int>(moves.size()), share, count);
}

}  // namespace allfold::gpu
