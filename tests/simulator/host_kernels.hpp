// What the zero-copy kernel and those of fused calls do, for blocks that run on the host.
#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include "gpu/device/algorithms/rms_norm.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/zero_copy.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/cpu_rms_norm.hpp"

namespace allfold::testing {

/// `reduce` takes a span of vectors. Returns whether the offer was declined.
template <class Block, class Reduce>
bool run_offer(Block& block, const algorithms::ZeroCopyTask& zero_copy, int channel,
               const Reduce& reduce) {
  using algorithms::ZeroCopyLoop;
  const protocol::Endpoint& at = zero_copy.task.at;
  const auto run_loop = [&](algorithms::ZeroCopyCollective<Block>& call) {
    if (zero_copy.loop == ZeroCopyLoop::sum_whole) return call.sum_whole(reduce);
    return protocol::with_most_ranks(at.ranks(), [&](auto most_ranks) {
      constexpr int most = decltype(most_ranks)::value;
      if (zero_copy.loop == ZeroCopyLoop::gather) return call.template gather<most>();
      return call.template sum<most>(protocol::negative_zeros(at.signature.type()), reduce);
    });
  };
  bool is_declined = false;
  const bool finished =
      algorithms::ZeroCopyCollective(block, zero_copy, channel).run(run_loop, [&] {
        is_declined = true;
        block.sync();
        return run_channel(block, zero_copy.task, channel);
      });
  finish_share(block, zero_copy.task, channel, finished);
  return is_declined;
}

/// For `algorithms::HookedRows`. A thread takes whole rows, and reaches them only through the
/// block.
template <class Block, class Hooked>
void normalize_hooked_rows(Block& block, const FusedNorm& norm, const Hooked& work) {
  using Bytes = std::vector<std::byte>;
  constexpr std::size_t width = sizeof(protocol::Vector);
  const auto read = [&](const void* from, std::size_t bytes) {
    Bytes data(bytes + width);
    for (std::size_t at = 0; at < bytes; at += width) {
      const protocol::Vector vector =
          block.load(static_cast<const std::byte*>(from) + at, bytes - at);
      std::memcpy(&data[at], &vector, width);
    }
    return data;
  };
  const auto write = [&](void* to, const Bytes& data, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += width) {
      protocol::Vector vector;
      std::memcpy(&vector, &data[at], width);
      block.store(static_cast<std::byte*>(to) + at, bytes - at, vector);
    }
  };
  struct FinishedRow {
    std::size_t index;
    Bytes output, residual, scale;
  };

  const auto& rows = work.rows;
  const std::size_t row_bytes = norm.row_bytes();
  std::vector<FinishedRow> finished;
  for (std::size_t i = block.thread(); i < rows.count; i += block.threads()) {
    const std::size_t index = work.first + i;
    std::vector<Bytes> inputs;
    std::vector<const std::byte*> addresses;
    addresses.reserve(rows.inputs);
    for (int rank = 0; rank < rows.inputs; ++rank)
      addresses.push_back(
          inputs.emplace_back(read(rows.input(rank) + index * row_bytes, row_bytes)).data());
    FinishedRow& row = finished.emplace_back(FinishedRow{
        index, Bytes(row_bytes + width),
        norm.has_residual ? read(rows.residual + index * row_bytes, row_bytes) : Bytes{},
        Bytes(width)});
    Bytes sums(row_bytes);
    numeric::find_kernel(InstructionSet::portable, norm.type, Op::sum)(
        {addresses.data(), rows.inputs, nullptr, sums.data(), nullptr, row_bytes});
    const Bytes weight = read(norm.weight, row_bytes);
    FusedNorm own = norm;
    own.weight = weight.data();
    own.residual = row.residual.data();
    own.row_scales = reinterpret_cast<float*>(row.scale.data());
    numeric::normalize_rows(own, 0, 1, sums.data(), row.output.data());
  }
  block.sync();
  work.has_read();
  if (!norm.is_quantized() && !work.may_write()) return;
  for (const FinishedRow& row : finished) {
    for (int output = 0; output < rows.outputs; ++output) {
      const algorithms::NormResults to = rows.results(output).from(norm, row.index);
      write(to.output, row.output, norm.output_row_bytes());
      if (to.residual != nullptr) write(to.residual, row.residual, row_bytes);
      if (to.row_scales != nullptr) write(to.row_scales, row.scale, sizeof(float));
    }
  }
}

template <class Block, class Rows>
void normalize_on_host(Block& block, const FusedNorm& norm, const Rows& rows) {
  normalize_hooked_rows(block, norm, algorithms::HookedRows{rows, 0, [] {}, [] { return true; }});
}

/// Runs a task whose channels take whole rows.
template <class Block>
void run_whole_rows(Block& block, const algorithms::NormTask& fused, int channel) {
  const auto hooked = [&](const auto& work) { normalize_hooked_rows(block, fused.norm, work); };
  const auto any = [&](const auto& rows) { normalize_on_host(block, fused.norm, rows); };
  const auto attempt = [&](algorithms::FusedNormCall<Block>& call) {
    if (!fused.is_direct())
      return fused.makes_offer ? call.two_shot_any(any) : algorithms::ZeroCopyState::declined;
    if (fused.algorithm == Algorithm::two_shot) return call.two_shot(hooked);
    return call.one_shot(fused.norm.row_bytes(), hooked);
  };
  algorithms::FusedNormCall(block, fused, channel).run(attempt, any);
}

}  // namespace allfold::testing
