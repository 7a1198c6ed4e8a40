#include "gpu/launch/enqueue.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "gpu/launch/launch_group.hpp"
#include "gpu/launch/observation.hpp"
#include "util/stack_memory.hpp"

namespace allfold::gpu {
namespace {

bool is_message(const LaunchRequest& request) { return is_point_to_point(request.call->kind); }

std::vector<cudaStream_t> streams_of(std::span<const LaunchRequest> requests,
                                     std::span<const LaunchRequest> pairs) {
  std::vector<cudaStream_t> streams;
  for (const std::span<const LaunchRequest> list : {requests, pairs}) {
    for (const LaunchRequest& request : list) {
      if (std::ranges::find(streams, request.stream) == streams.end())
        streams.push_back(request.stream);
    }
  }
  return streams;
}

/// Batch k has each rank's k-th collective, which may read what the one before wrote. There is
/// always a last batch, for the sends and receives to join.
std::vector<LaunchBatch> batches_of(std::span<const LaunchRequest> requests) {
  std::vector<LaunchBatch> batches(1);
  StackMemory memory;
  std::pmr::map<const GpuRank*, std::size_t> collectives(&memory);
  for (const LaunchRequest& request : requests) {
    if (is_message(request)) continue;
    const std::size_t batch = collectives[request.rank]++;
    if (batch == batches.size()) batches.emplace_back();
    batches[batch].push_back(request);
  }
  return batches;
}

/// Whether an earlier call may fail on the GPU, and leave garbage for this rank to send.
bool may_have_failed(const GpuRank& rank) {
  return !rank.launch_group->has_every_rank() || rank.sequence.ever_captured() ||
         rank.has_disagreed;
}

/// Copies the pairs that cannot fail, and adds the others to `tasks`, whose kernel will report a
/// failure.
void launch_pairs(Launcher& launcher, std::span<const LaunchRequest> pairs, LaunchBatch& tasks) {
  std::vector<protocol::ByteMove> moves;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const Call& send = *pairs[i].call;
    const Call& receive = *pairs[i + 1].call;
    GpuRank& sender = *pairs[i].rank;
    GpuRank& receiver = *pairs[i + 1].rank;
    const bool agree = send.type == receive.type && send.count == receive.count;
    if (!agree) sender.has_disagreed = receiver.has_disagreed = true;
    if (agree && (&sender == &receiver || !may_have_failed(sender))) {
      moves.push_back({receive.output, send.input, send.count * size_of(send.type)});
      ++sender.single_launch.of(send);
      ++receiver.single_launch.of(receive);
    } else {
      tasks.insert(tasks.end(), {pairs[i], pairs[i + 1]});
    }
  }
  if (moves.empty()) return;
  const Capacity capacity = pairs[0].rank->capacity_for(static_cast<int>(moves.size()));
  launch_moves(launcher, capacity, std::move(moves));
}

}  // namespace

std::vector<Sequence*> own_sequences(std::span<const LaunchRequest> requests,
                                     std::span<const LaunchRequest> pairs) {
  std::vector<Sequence*> sequences;
  for (const std::span<const LaunchRequest> list : {requests, pairs}) {
    for (const LaunchRequest& request : list) {
      Sequence* sequence = &request.rank->sequence;
      if (std::ranges::find(sequences, sequence) == sequences.end()) sequences.push_back(sequence);
    }
  }
  return sequences;
}

Enqueuer::Enqueuer(std::span<const LaunchRequest> requests, std::span<const LaunchRequest> pairs,
                   std::vector<Sequence*> sequences)
    : requests_(requests),
      pairs_(pairs),
      is_observed_(is_observed(requests) || is_observed(pairs)) {
  plan_batches();
  const OnGpu on(first().rank->gpu);
  launcher_.emplace(first().rank->uses_pdl, streams_of(requests, pairs), first().capture,
                    std::move(sequences));
}

void Enqueuer::plan_batches() {
  batches_ = batches_of(requests_);
  if (batches_.size() == 1) return;
  // Communicators whose ranks are all here go first, so as never to be queued behind a wait.
  std::map<std::uint64_t, int> ranks_here;
  for (const LaunchRequest& request : batches_[0]) ++ranks_here[request.rank->communicator()];
  const auto is_local = [&](const LaunchRequest& request) {
    const GpuRank& rank = *request.rank;
    return ranks_here[rank.communicator()] == rank.size() && rank.remote == nullptr &&
           (rank.size() == 1 || rank.device_comm.topology.shared_addresses);
  };
  std::vector<LaunchRequest> sorted(requests_.begin(), requests_.end());
  std::erase_if(sorted, is_message);
  const auto remote = std::stable_partition(sorted.begin(), sorted.end(), is_local);
  if (remote == sorted.begin()) return;
  batches_ = batches_of({sorted.begin(), remote});
  first_remote_ = batches_.size();
  if (remote != sorted.end())
    std::ranges::move(batches_of({remote, sorted.end()}), std::back_inserter(batches_));
}

void Enqueuer::launch_all_but_last() {
  LaunchBatch all;
  for (; next_ + 1 < batches_.size() && !has_norm(batches_[next_]); ++next_)
    all.insert(all.end(), batches_[next_].begin(), batches_[next_].end());
  launch_per_rank(*launcher_, all, /*is_only_launch=*/false);
}

void Enqueuer::begin_observed_batch() {
  observed_ = batches_[next_];
  if (next_ + 1 == batches_.size()) {
    observed_.insert(observed_.end(), pairs_.begin(), pairs_.end());
    std::ranges::copy_if(requests_, std::back_inserter(observed_), is_message);
  }
  launch_before(*launcher_, observed_);
}

bool Enqueuer::launch_next() {
  const OnGpu on(first().rank->gpu);
  Launcher& launcher = *launcher_;
  if (!norms_) {
    if (next_ <= first_remote_) launcher.discount_entries();
    // A call's input may be the output of the one before, so it cannot be scanned any earlier.
    if (is_observed_) {
      begin_observed_batch();
    } else if (launcher.room_in_queue() <= 0) {
      launch_all_but_last();
    }
    LaunchBatch& batch = batches_[next_];
    batch = launch_complete_collectives(launcher, std::move(batch));
    if (has_norm(batch)) norms_.emplace(batch, /*is_only_batch=*/batches_.size() == 1);
  }
  if (norms_) {
    norms_->launch_next(launcher);
    if (!norms_->are_done()) return false;
    norms_.reset();
  }
  LaunchBatch tasks = std::move(batches_[next_]);
  const bool is_last = ++next_ == batches_.size();
  if (is_last) {
    launch_pairs(launcher, pairs_, tasks);
    std::ranges::copy_if(requests_, std::back_inserter(tasks), is_message);
  }
  launch_per_rank(launcher, tasks, /*is_only_launch=*/batches_.size() == 1);
  if (is_observed_) launch_after(launcher, observed_);
  if (is_last) launcher.finish();
  return is_last;
}

}  // namespace allfold::gpu
