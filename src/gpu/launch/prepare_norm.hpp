// From an all-reduce with RMSNorm to what its kernels need, on the host.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/launch/prepare.hpp"

namespace allfold::algorithms {

/// Whether all that a kernel reads and writes in vectors starts on one.
bool are_aligned(const FusedNorm& norm, std::span<const std::byte* const> inputs,
                 std::span<const NormResults> results);
/// For blocks that each have `rows` rows.
RowLayout layout_for(const FusedNorm& norm, int inputs, std::size_t rows, bool is_aligned);

/// It makes no offer.
NormTask make_norm_task(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                        const plan::FusedKernelPlan& plan);

/// Adds an offer to run `algorithm`, unless a buffer is misaligned, or `shifts_of` has nothing for
/// one that peers need.
bool add_offer(NormTask& fused, Algorithm algorithm,
               const std::function<std::optional<Shifts>(const void*)>& shifts_of);

}  // namespace allfold::algorithms
