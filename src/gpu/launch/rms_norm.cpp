#include "gpu/launch/rms_norm.hpp"

#include <algorithm>
#include <vector>

#include "gpu/device/algorithms/local_norm.hpp"
#include "gpu/launch/enqueue.hpp"
#include "gpu/launch/prepare_norm.hpp"
#include "gpu/memory/ipc_exporter.hpp"
#include "util/bytes.hpp"
#include "util/math.hpp"

namespace allfold::gpu {
namespace {

using algorithms::NormResults;

bool is_fused(const LaunchRequest& request) { return request.call->norm != nullptr; }

/// The requests at the start of `requests` that are of one communicator.
std::span<const LaunchRequest> first_communicator(std::span<const LaunchRequest> requests) {
  const auto differs = [&](const LaunchRequest& request) {
    return request.rank->communicator() != requests[0].rank->communicator();
  };
  return {requests.begin(), std::ranges::find_if(requests, differs)};
}

/// Returns false, and launches nothing, if the call takes two steps.
bool launch_fused_kernel(Launcher& launcher, const LaunchRequest& request) {
  GpuRank& rank = *request.rank;
  const Call& call = *request.call;
  const algorithms::DeviceComm& comm = rank.device_comm;
  if (rank.remote != nullptr || call.parts) return false;
  const auto plan = plan::plan_fused_kernel(*call.norm, comm.topology, comm.forced);
  if (!plan) return false;
  algorithms::NormTask fused = algorithms::make_norm_task(comm, call, request.serial, *plan);
  rank.note_choice(fused.task.choice);
  const auto algorithm = plan::zero_copy_algorithm(*call.norm, *plan, comm.topology, comm.forced,
                                                   launcher.is_captured());
  const auto shifts_of = [&](const void* buffer) {
    return rank.exporter->export_buffer(buffer, /*is_used=*/true, launcher,
                                        /*gains_little=*/algorithm == Algorithm::one_shot);
  };
  if (algorithm && any_allocation_is_registered() && add_offer(fused, *algorithm, shifts_of))
    rank.note_offer({*algorithm, Protocol::direct}, call.number);
  launcher.launch_rms_norm(fused);
  return true;
}

/// `local` lacks only its counts and its layout.
void launch_local_norm(Launcher& launcher, const Capacity& capacity, algorithms::LocalNorm local,
                       std::span<const std::byte* const> inputs,
                       std::span<const NormResults> results) {
  const std::size_t most_blocks = capacity.block_limit > 0
                                      ? capacity.block_limit
                                      : capacity.multiprocessors * blocks_per_multiprocessor;
  local.block_rows = std::max<std::size_t>(divide_up(local.rows, most_blocks), 1);
  local.inputs = static_cast<int>(inputs.size());
  local.outputs = static_cast<int>(results.size());
  local.layout = algorithms::layout_for(local.norm, local.inputs, local.block_rows,
                                        algorithms::are_aligned(local.norm, inputs, results));
  std::vector<std::byte> addresses;
  put_items(addresses, inputs);
  put_items(addresses, results);
  launcher.launch(local_norm_kernel(),
                  std::max<std::size_t>(divide_up(local.rows, local.block_rows), 1), addresses,
                  local);
}

/// The rows, and not bytes, of one batch.
ByteRange rows_in(std::size_t batch, const FusedNorm& norm) {
  const std::size_t most =
      norm.is_quantized() ? plan::sums_scratch_bytes / norm.row_bytes() : norm.rows;
  return ByteRange{0, norm.rows}.clip({batch * most, most});
}

/// The all-reduce of some rows. It keeps the call's kind and signature, which the ranks compare.
Call first_step(const LaunchRequest& request, ByteRange rows) {
  const FusedNorm& norm = *request.call->norm;
  Call sum = *request.call;
  sum.norm = nullptr;
  sum.continues = rows.offset != 0;
  sum.input = sum.input_from(rows.offset * norm.row_length);
  sum.count = rows.bytes * norm.row_length;
  if (norm.is_quantized()) sum.output = request.rank->device_comm.sums_scratch;
  return sum;
}

void launch_second_step(Launcher& launcher, const LaunchRequest& request, const std::byte* sums,
                        ByteRange rows) {
  const FusedNorm& norm = *request.call->norm;
  const NormResults results = algorithms::results_of(norm, request.call->output);
  algorithms::LocalNorm local{};
  local.norm = norm;
  local.first = rows.offset;
  local.rows = rows.bytes;
  local.progress = &request.rank->device_comm.at.progress();
  launch_local_norm(launcher, request.rank->capacity_for(1), local, std::array{sums},
                    std::array{results.from(norm, rows.offset)});
}

}  // namespace

bool has_norm(const LaunchBatch& batch) { return std::ranges::any_of(batch, is_fused); }

NormLaunches::NormLaunches(LaunchBatch& batch, bool is_only_batch) {
  LaunchBatch others;
  for (std::span<const LaunchRequest> left = batch; !left.empty();) {
    const std::span<const LaunchRequest> run = first_communicator(left);
    // Ranks that disagree must still share a launch, whose kernel then reports it.
    LaunchBatch& list = std::ranges::any_of(run, is_fused) ? requests_ : others;
    list.insert(list.end(), run.begin(), run.end());
    left = left.subspan(run.size());
  }
  batch = std::move(others);
  is_only_launch_ = is_only_batch && batch.empty();
}

void NormLaunches::launch_next(Launcher& launcher) {
  const auto requests = first_communicator(std::span{requests_}.subspan(next_));
  const bool is_over = (requests.size() == 1 && launch_fused_kernel(launcher, requests[0])) ||
                       launch_two_steps(launcher, requests);
  batch_ = is_over ? 0 : batch_ + 1;
  if (is_over) next_ += requests.size();
}

bool NormLaunches::launch_two_steps(Launcher& launcher, std::span<const LaunchRequest> requests) {
  std::vector<Call> sums;
  sums.reserve(requests.size());
  LaunchBatch first_steps;
  bool is_last = true;
  for (LaunchRequest request : requests) {
    if (is_fused(request)) {
      const ByteRange rows = rows_in(batch_, *request.call->norm);
      if (batch_ > 0 && rows.bytes == 0) continue;
      is_last &= rows.offset + rows.bytes == request.call->norm->rows;
      request.call = &sums.emplace_back(first_step(request, rows));
      if (request.planned) request.planned = request.rank->schedules->find(*request.call);
    } else if (batch_ > 0) {
      continue;
    }
    first_steps.push_back(std::move(request));
  }
  launch_per_rank(launcher, first_steps, is_only_launch_ && batch_ == 0 && is_last);
  auto sum = sums.begin();
  for (const LaunchRequest& request : requests) {
    if (!is_fused(request)) continue;
    const ByteRange rows = rows_in(batch_, *request.call->norm);
    if (batch_ > 0 && rows.bytes == 0) continue;
    const std::byte* const summed = sum++->output;
    if (rows.bytes != 0) launch_second_step(launcher, request, summed, rows);
  }
  return is_last;
}

void launch_norm_for_all(Launcher& launcher, std::span<const LaunchRequest> requests,
                         protocol::LaunchCount count) {
  std::vector<const std::byte*> inputs;
  std::vector<NormResults> results;
  for (const LaunchRequest& request : requests) {
    const NormResults own = algorithms::results_of(*request.call->norm, request.call->output);
    inputs.push_back(request.call->input);
    results.push_back(own);
  }
  algorithms::LocalNorm local{};
  local.norm = *requests[0].call->norm;
  local.rows = local.norm.rows;
  local.count = count;
  launch_local_norm(launcher, requests[0].rank->capacity_for(static_cast<int>(requests.size())),
                    local, inputs, results);
}

}  // namespace allfold::gpu
