#include "keyed/batch_runner.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "allfold/group.hpp"
#include "util/math.hpp"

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

std::size_t padded_piece(const CollectiveRequest& request) {
  return round_up(request.piece_bytes(), 16);
}

std::size_t footprint(const CollectiveRequest& request) {
  return padded_piece(request) * std::max(request.input_pieces(), request.output_pieces());
}

auto pack_of(const CollectiveRequest& request) {
  return std::tuple{request.kind, request.type, request.op, request.root};
}

void copy_on_cpu(std::span<const CopyRange> copies) {
  constexpr std::size_t ahead = 2;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (i + ahead < copies.size()) {
      prefetch(copies[i + ahead].from, copies[i + ahead].bytes);
      prefetch(copies[i + ahead].to, copies[i + ahead].bytes);
    }
    std::memcpy(copies[i].to, copies[i].from, copies[i].bytes);
  }
}

}  // namespace

BatchRunner::BatchRunner(const NodeLayout& layout, std::span<Communicator> comms)
    : on_gpu_(layout.devices.front().is_cuda()),
      capacity_(on_gpu_ ? gpu_pack_bytes : cpu_pack_bytes) {
  devices_.reserve(comms.size());
  for (std::size_t i = 0; i < comms.size(); ++i) {
    const Device device = layout.devices[i];
    auto work = std::ranges::find(devices_, device, &DeviceWork::device);
    if (work == devices_.end())
      work = devices_.insert(work,
                             {device, on_gpu_ ? std::make_unique<GpuQueue>(device) : nullptr, {}});
    calls_.push_back(
        {&comms[i], &*work, allocate_array<std::byte>(2 * capacity_, device), {}, {}, {}});
  }
}

bool BatchRunner::is_small(const CollectiveRequest& request) const {
  // Each pre-multiplied sum has scalars of its own.
  return footprint(request) <= capacity_ / least_in_pack && request.op != Op::premul_sum;
}

std::size_t BatchRunner::next_step(std::span<const UsePtr> uses) const {
  const CollectiveRequest& first = uses.front()->request;
  std::size_t count = 0;
  for (std::size_t bytes = 0; count < uses.size(); ++count) {
    const CollectiveRequest& request = uses[count]->request;
    bytes += footprint(request);
    if (!is_small(request) || pack_of(request) != pack_of(first) || bytes > capacity_) break;
  }
  return std::max<std::size_t>(count, 1);
}

void BatchRunner::run(UseBatch& batch, const OnDone& on_done) {
  const auto precedes = [&](const UsePtr& a, const UsePtr& b) {
    return is_small(a->request) &&
           (!is_small(b->request) || pack_of(a->request) < pack_of(b->request));
  };
  if (!std::ranges::is_sorted(batch, precedes)) std::ranges::stable_sort(batch, precedes);

  std::span<UsePtr> unfinished = batch;
  std::size_t launched = 0;
  std::size_t bytes_in_flight = 0;
  while (!unfinished.empty()) {
    const std::span<UsePtr> rest = unfinished.subspan(launched);
    const std::span<UsePtr> step = rest.first(next_step(rest));
    for (const UsePtr& use : step) bytes_in_flight += footprint(use->request);
    if (on_gpu_) follow_streams(step);
    if (step.size() == 1) {
      run_alone(*step.front());
    } else {
      run_packed(step);
    }
    launched += step.size();
    if (on_gpu_ && launched < unfinished.size() &&
        bytes_in_flight + footprint(unfinished[launched]->request) <= most_in_flight)
      continue;
    wait();
    on_done(unfinished.first(launched));
    unfinished = unfinished.subspan(std::exchange(launched, 0));
    bytes_in_flight = 0;
  }
}

void BatchRunner::follow_streams(std::span<const UsePtr> uses) {
  std::vector<const StreamMark*> marks;
  for (const DeviceWork& work : devices_) {
    marks.clear();
    for (const UsePtr& use : uses) {
      for (const SubmissionPtr& submission : use->submissions) {
        if (submission->device == work.device) marks.push_back(&submission->mark);
      }
    }
    work.queue->follow(marks);
  }
}

void BatchRunner::run_alone(const KeyUse& use) {
  for (std::size_t i = 0; i < calls_.size(); ++i) {
    const KeyedSubmission& submission = *use.submissions[i];
    RankCall& rank_call = calls_[i];
    rank_call.input = submission.input;
    rank_call.output = submission.output;
    rank_call.op = submission.op;
    // A sender with no output works in place, which writes nothing.
    if (submission.request.sender != nobody && submission.output.count == 0)
      rank_call.output = {const_cast<void*>(submission.input.data), use.request.count,
                          use.request.type};
  }
  call(use.request);
}

void BatchRunner::run_packed(std::span<const UsePtr> uses) {
  CollectiveRequest pack = uses.front()->request;
  std::size_t stride = 0;
  for (const UsePtr& use : uses) stride += padded_piece(use->request);
  pack.count = stride / size_of(pack.type);
  const std::size_t inputs = pack.input_pieces();
  const std::size_t outputs = pack.output_pieces();
  const std::size_t output_at = inputs == 1 && outputs == 1 ? 0 : capacity_;

  // Piece p of every collective goes into piece p of the pack.
  const auto for_each_buffer = [&](auto copy_pieces) {
    std::size_t offset = 0;
    for (const UsePtr& use : uses) {
      look_ahead(uses, &use - uses.data());
      for (std::size_t i = 0; i < calls_.size(); ++i) {
        copy_pieces(*calls_[i].work, calls_[i].staging.get() + offset, *use->submissions[i],
                    use->request.piece_bytes());
      }
      offset += padded_piece(use->request);
    }
    flush_copies();
  };

  for_each_buffer([&](DeviceWork& work, std::byte* packed, const KeyedSubmission& submission,
                      std::size_t bytes) {
    const auto* input = static_cast<const std::byte*>(submission.input.data);
    for (std::size_t p = 0; submission.input.count > 0 && p < inputs; ++p)
      work.copies.push_back({packed + p * stride, input + p * bytes, bytes});
  });
  for (RankCall& rank_call : calls_) {
    rank_call.input = {rank_call.staging.get(), inputs * pack.count, pack.type};
    rank_call.output = {rank_call.staging.get() + output_at, outputs * pack.count, pack.type};
    rank_call.op = pack.op;
  }
  call(pack);
  for_each_buffer([&](DeviceWork& work, std::byte* packed, const KeyedSubmission& submission,
                      std::size_t bytes) {
    auto* output = static_cast<std::byte*>(submission.output.data);
    if (submission.request.sender != nobody && output == submission.input.data) return;
    for (std::size_t p = 0; submission.output.count > 0 && p < outputs; ++p)
      work.copies.push_back({output + p * bytes, packed + output_at + p * stride, bytes});
  });
}

void BatchRunner::flush_copies() {
  for (DeviceWork& work : devices_) {
    if (on_gpu_) {
      work.queue->copy(work.copies);
    } else {
      copy_on_cpu(work.copies);
    }
    work.copies.clear();
  }
}

void BatchRunner::call(const CollectiveRequest& request) {
  const auto calls = [&] {
    for (const auto& [comm, work, staging, input, output, op] : calls_) {
      const Stream stream = on_gpu_ ? work->queue->stream() : Stream{};
      switch (request.kind) {
        case KeyedKind::all_reduce: comm->all_reduce(input, output, op, stream); break;
        case KeyedKind::reduce: comm->reduce(input, output, op, request.root, stream); break;
        case KeyedKind::reduce_scatter: comm->reduce_scatter(input, output, op, stream); break;
        case KeyedKind::all_gather: comm->all_gather(input, output, stream); break;
        case KeyedKind::all_to_all: comm->all_to_all(input, output, stream); break;
        case KeyedKind::broadcast: comm->broadcast(input, output, request.root, stream); break;
      }
    }
  };
  if (on_gpu_ || calls_.size() == 1 || footprint(request) < least_to_spread) return group(calls);
  async(calls).wait();
}

void BatchRunner::wait() {
  if (!on_gpu_) return;
  for (const DeviceWork& work : devices_) work.queue->wait();
  for (const RankCall& rank_call : calls_) rank_call.comm->synchronize();
}

void BatchRunner::abandon() noexcept {
  for (const DeviceWork& work : devices_) {
    try {
      if (work.queue) work.queue->wait();
    } catch (const std::exception&) {
      // CUDA has failed, so nothing runs.
    }
  }
}

}  // namespace allfold::keyed
