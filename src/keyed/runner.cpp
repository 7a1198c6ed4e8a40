#include "keyed/runner.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "allfold/group.hpp"

namespace allfold::keyed {
namespace {

/// On the CPU, the packs of all ranks should stay in the cache.
constexpr std::size_t cpu_pack_bytes = 64 << 10;
constexpr std::size_t gpu_pack_bytes = 1 << 20;
/// Below this share of a pack, two copies cost less than a call.
constexpr std::size_t least_in_pack = 16;
/// From here on each CPU rank works on a thread of its own.
constexpr std::size_t least_to_spread = 512 << 10;
/// Collectives that are on the GPU's stream are not kept waiting for more than this behind them.
constexpr std::size_t most_in_flight = 32 << 20;

std::size_t padded_piece(const Claim& claim) { return (claim.piece_bytes() + 15) / 16 * 16; }

std::size_t footprint(const Claim& claim) {
  return padded_piece(claim) * std::max(claim.input_pieces(), claim.output_pieces());
}

auto pack_of(const Claim& claim) {
  return std::tuple{claim.kind, claim.type, claim.op, claim.root};
}

void copy_on_cpu(std::span<const Move> moves) {
  constexpr std::size_t ahead = 2;
  for (std::size_t i = 0; i < moves.size(); ++i) {
    if (i + ahead < moves.size()) {
      prefetch(moves[i + ahead].from, moves[i + ahead].bytes);
      prefetch(moves[i + ahead].to, moves[i + ahead].bytes);
    }
    std::memcpy(moves[i].to, moves[i].from, moves[i].bytes);
  }
}

}  // namespace

Runner::Runner(const Seats& seats, std::span<Communicator> comms)
    : on_gpu_(seats.devices.front().is_cuda()),
      capacity_(on_gpu_ ? gpu_pack_bytes : cpu_pack_bytes) {
  lanes_.reserve(comms.size());
  for (std::size_t i = 0; i < comms.size(); ++i) {
    const Device device = seats.devices[i];
    auto lane = std::ranges::find(lanes_, device, &Lane::device);
    if (lane == lanes_.end())
      lane =
          lanes_.insert(lane, {device, on_gpu_ ? std::make_unique<GpuQueue>(device) : nullptr, {}});
    members_.push_back(
        {&comms[i], &*lane, allocate_array<std::byte>(2 * capacity_, device), {}, {}, {}});
  }
}

bool Runner::is_small(const Claim& claim) const {
  // Each pre-multiplied sum has scalars of its own.
  return footprint(claim) <= capacity_ / least_in_pack && claim.op != Op::premul_sum;
}

std::size_t Runner::next_step(std::span<const UsePtr> uses) const {
  const Claim& first = uses.front()->claim;
  std::size_t count = 0;
  for (std::size_t bytes = 0; count < uses.size(); ++count) {
    const Claim& claim = uses[count]->claim;
    bytes += footprint(claim);
    if (!is_small(claim) || pack_of(claim) != pack_of(first) || bytes > capacity_) break;
  }
  return std::max<std::size_t>(count, 1);
}

void Runner::run(Batch& batch, const OnDone& on_done) {
  const auto precedes = [&](const UsePtr& a, const UsePtr& b) {
    return is_small(a->claim) && (!is_small(b->claim) || pack_of(a->claim) < pack_of(b->claim));
  };
  if (!std::ranges::is_sorted(batch, precedes)) std::ranges::stable_sort(batch, precedes);

  std::span<UsePtr> unfinished = batch;
  std::size_t launched = 0;
  std::size_t bytes_in_flight = 0;
  while (!unfinished.empty()) {
    const std::span<UsePtr> rest = unfinished.subspan(launched);
    const std::span<UsePtr> step = rest.first(next_step(rest));
    for (const UsePtr& use : step) bytes_in_flight += footprint(use->claim);
    if (on_gpu_) follow_streams(step);
    if (step.size() == 1) {
      run_alone(*step.front());
    } else {
      run_packed(step);
    }
    launched += step.size();
    if (on_gpu_ && launched < unfinished.size() &&
        bytes_in_flight + footprint(unfinished[launched]->claim) <= most_in_flight)
      continue;
    wait();
    on_done(unfinished.first(launched));
    unfinished = unfinished.subspan(std::exchange(launched, 0));
    bytes_in_flight = 0;
  }
}

void Runner::follow_streams(std::span<const UsePtr> uses) {
  std::vector<const Mark*> marks;
  for (const Lane& lane : lanes_) {
    marks.clear();
    for (const UsePtr& use : uses) {
      for (const ArrivalPtr& arrival : use->arrivals) {
        if (arrival->device == lane.device) marks.push_back(&arrival->mark);
      }
    }
    lane.queue->follow(marks);
  }
}

void Runner::run_alone(const Use& use) {
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Arrival& arrival = *use.arrivals[i];
    Member& member = members_[i];
    member.input = arrival.input;
    member.output = arrival.output;
    member.op = arrival.op;
    // A sender with no output works in place, which writes nothing.
    if (arrival.claim.sender != nobody && arrival.output.count == 0)
      member.output = {const_cast<void*>(arrival.input.data), use.claim.count, use.claim.type};
  }
  call(use.claim);
}

void Runner::run_packed(std::span<const UsePtr> uses) {
  Claim pack = uses.front()->claim;
  std::size_t stride = 0;
  for (const UsePtr& use : uses) stride += padded_piece(use->claim);
  pack.count = stride / size_of(pack.type);
  const std::size_t inputs = pack.input_pieces();
  const std::size_t outputs = pack.output_pieces();
  const std::size_t output_at = inputs == 1 && outputs == 1 ? 0 : capacity_;

  // Piece p of every collective goes into piece p of the pack.
  const auto for_each_buffer = [&](auto copy_pieces) {
    std::size_t offset = 0;
    for (const UsePtr& use : uses) {
      look_ahead(uses, &use - uses.data());
      for (std::size_t i = 0; i < members_.size(); ++i) {
        copy_pieces(*members_[i].lane, members_[i].staging.get() + offset, *use->arrivals[i],
                    use->claim.piece_bytes());
      }
      offset += padded_piece(use->claim);
    }
    flush_moves();
  };

  for_each_buffer([&](Lane& lane, std::byte* packed, const Arrival& arrival, std::size_t bytes) {
    const auto* input = static_cast<const std::byte*>(arrival.input.data);
    for (std::size_t p = 0; arrival.input.count > 0 && p < inputs; ++p)
      lane.moves.push_back({packed + p * stride, input + p * bytes, bytes});
  });
  for (Member& member : members_) {
    member.input = {member.staging.get(), inputs * pack.count, pack.type};
    member.output = {member.staging.get() + output_at, outputs * pack.count, pack.type};
    member.op = pack.op;
  }
  call(pack);
  for_each_buffer([&](Lane& lane, std::byte* packed, const Arrival& arrival, std::size_t bytes) {
    auto* output = static_cast<std::byte*>(arrival.output.data);
    if (arrival.claim.sender != nobody && output == arrival.input.data) return;
    for (std::size_t p = 0; arrival.output.count > 0 && p < outputs; ++p)
      lane.moves.push_back({output + p * bytes, packed + output_at + p * stride, bytes});
  });
}

void Runner::flush_moves() {
  for (Lane& lane : lanes_) {
    if (on_gpu_) {
      lane.queue->copy(lane.moves);
    } else {
      copy_on_cpu(lane.moves);
    }
    lane.moves.clear();
  }
}

void Runner::call(const Claim& claim) {
  const auto calls = [&] {
    for (const auto& [comm, lane, staging, input, output, op] : members_) {
      const Stream stream = on_gpu_ ? lane->queue->stream() : Stream{};
      switch (claim.kind) {
        case Kind::all_reduce: comm->all_reduce(input, output, op, stream); break;
        case Kind::reduce: comm->reduce(input, output, op, claim.root, stream); break;
        case Kind::reduce_scatter: comm->reduce_scatter(input, output, op, stream); break;
        case Kind::all_gather: comm->all_gather(input, output, stream); break;
        case Kind::all_to_all: comm->all_to_all(input, output, stream); break;
        case Kind::broadcast: comm->broadcast(input, output, claim.root, stream); break;
      }
    }
  };
  if (on_gpu_ || members_.size() == 1 || footprint(claim) < least_to_spread) return group(calls);
  async(calls).wait();
}

void Runner::wait() {
  if (!on_gpu_) return;
  for (const Lane& lane : lanes_) lane.queue->wait();
  for (const Member& member : members_) member.comm->synchronize();
}

void Runner::abandon() noexcept {
  for (const Lane& lane : lanes_) {
    try {
      if (lane.queue) lane.queue->wait();
    } catch (const std::exception&) {
      // CUDA has failed, so nothing runs.
    }
  }
}

}  // namespace allfold::keyed
