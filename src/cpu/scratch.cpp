#include "cpu/scratch.hpp"

#include <algorithm>
#include <bit>

#include "plan/cpu_plan.hpp"
#include "util/math.hpp"

namespace allfold::cpu {
namespace {

constexpr std::size_t page = 4096;
/// Added to strides, so that the same place in every rank's memory is not one cache set.
constexpr std::size_t skew = 128;

/// There is a channel for each pair of ranks, so blocks shrink as the ranks grow.
std::size_t block_capacity_for(std::size_t ranks) {
  constexpr std::size_t address_space = 256 << 20;
  const std::size_t share = address_space / (ranks * ranks * CpuScratch::cells_per_channel);
  return std::bit_floor(std::clamp<std::size_t>(share, 256, 32 << 10));
}

}  // namespace

CpuScratch::CpuScratch(bootstrap::Bootstrap& bootstrap)
    : ranks_(bootstrap.size()),
      header_bytes_(round_up(std::max(offsetof(RoundHeader, packet) + plan::cpu_ll_capacity,
                                      sizeof(RoundHeader) + ranks_ * sizeof(Extent)),
                             page) +
                    skew),
      slot_bytes_(plan::cpu_slot_bytes(bootstrap.size())),
      mailbox_bytes_(plan::cpu_mailbox_bytes(bootstrap.size()) + skew),
      block_capacity_(block_capacity_for(ranks_)) {
  const std::size_t headers_at = round_up((1 + ranks_) * sizeof(WaitStatus), page);
  const std::size_t slots_at = round_up(headers_at + 2 * ranks_ * header_bytes_, page);
  const std::size_t mailboxes_at = slots_at + 2 * ranks_ * slot_bytes_;
  const std::size_t channels_at = mailboxes_at + ranks_ * ranks_ * mailbox_bytes_;
  memory_ =
      bootstrap.share_memory("allfold-scratch", channels_at + ranks_ * ranks_ * channel_bytes());
  base_ = memory_->data();
  headers_ = base_ + headers_at;
  slots_ = base_ + slots_at;
  mailboxes_ = base_ + mailboxes_at;
  channels_ = base_ + channels_at;
}

}  // namespace allfold::cpu
