#include "gpu/launch/prepare_norm.hpp"

#include <algorithm>
#include <array>

#include "util/math.hpp"

namespace allfold::algorithms {
namespace {

bool has_aligned_buffers(const NormTask& fused) {
  return are_aligned(fused.norm, std::array{fused.task.input},
                     std::array{results_of(fused.norm, fused.task.output)});
}

/// Sets what the first attempt does.
void deal_rows(NormTask& fused, Algorithm algorithm) {
  const protocol::Endpoint& at = fused.task.at;
  const bool two_shot = algorithm == Algorithm::two_shot;
  const std::size_t each = divide_up(fused.norm.rows, two_shot ? at.ranks() : 1);
  fused.algorithm = algorithm;
  fused.first_row = two_shot ? at.rank * each : 0;
  fused.end_row = std::min(fused.first_row + each, fused.norm.rows);
  fused.channel_rows = divide_up(each, fused.task.channels);
  // The code for one-shot is shorter for having one layout.
  const std::size_t rows = two_shot ? fused.channel_rows : plan::norm_block_warps;
  fused.layout = layout_for(fused.norm, at.ranks(), rows, has_aligned_buffers(fused));
}

}  // namespace

bool are_aligned(const FusedNorm& norm, std::span<const std::byte* const> inputs,
                 std::span<const NormResults> results) {
  const auto bits = [](const void* address) { return reinterpret_cast<std::uintptr_t>(address); };
  std::uintptr_t all = bits(norm.weight);
  for (const std::byte* input : inputs) all |= bits(input);
  for (const NormResults& each : results) all |= bits(each.output) | bits(each.residual);
  return all % plan::vector_bytes == 0;
}

RowLayout layout_for(const FusedNorm& norm, int inputs, std::size_t rows, bool is_aligned) {
  RowLayout layout{.is_in_registers = is_aligned && inputs <= plan::register_ranks &&
                                      plan::fits_in_registers(norm),
                   .warps_log2 = plan::row_warps_log2(norm),
                   .pairs = plan::row_vectors / 2};
  // Warps that would have no row take half of another's work.
  if (std::max<std::size_t>(rows, 1) << layout.warps_log2 <= plan::norm_block_warps / 2) {
    ++layout.warps_log2;
    layout.pairs /= 2;
  }
  return layout;
}

NormTask make_norm_task(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                        const plan::FusedKernelPlan& plan) {
  NormTask fused{};
  fused.task = task_for(device_comm, call, serial,
                        OwnedRoute(call, device_comm.at.rank, device_comm.at.ranks()).get());
  fused.task.channels = plan.channels;
  fused.task.choice = plan.choice;
  fused.task.chunk = plan.split_chunk;
  fused.norm = *call.norm;
  fused.row_channels = plan.row_channels;
  fused.split_steps = plan.split_steps;
  fused.partials = device_comm.row_partials;
  fused.shares = plan.shares;
  fused.is_short = plan.is_short;
  deal_rows(fused, plan.choice.algorithm);
  return fused;
}

bool add_offer(NormTask& fused, Algorithm algorithm,
               const std::function<std::optional<Shifts>(const void*)>& shifts_of) {
  if (!has_aligned_buffers(fused)) return false;
  const GpuTask& task = fused.task;
  const FusedNorm& norm = fused.norm;
  const std::optional<Shifts> input = shifts_of(task.input);
  if (!input) return false;
  const auto of_written = [&](const void* buffer) -> std::optional<Shifts> {
    if (buffer == nullptr || algorithm != Algorithm::two_shot) return Shifts{};
    return buffer == task.input ? input : shifts_of(buffer);
  };
  const std::optional<Shifts> output = of_written(task.output);
  const std::optional<Shifts> residual = output ? of_written(norm.residual) : std::nullopt;
  const std::optional<Shifts> scales = residual ? of_written(norm.row_scales) : std::nullopt;
  if (!output || !residual || !scales) return false;
  for (int peer = 0; peer < task.at.ranks(); ++peer) {
    fused.buffers[peer] = {shifted(task.input, (*input)[peer]),
                           shifted(task.output, (*output)[peer])};
    fused.extras[peer] = {shifted(norm.residual, (*residual)[peer]),
                          shifted(norm.row_scales, (*scales)[peer])};
  }
  deal_rows(fused, algorithm);
  return fused.makes_offer = true;
}

}  // namespace allfold::algorithms
