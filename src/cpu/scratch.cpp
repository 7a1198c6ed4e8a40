#include "cpu/scratch.hpp"

#include <algorithm>
#include <bit>

#include "plan/cpu_plan.hpp"
#include "util/cache_line.hpp"
#include "util/math.hpp"

namespace allfold::cpu {
namespace {

constexpr std::size_t page = 4096;

/// A rank has a ring for each peer, so the rings shrink as the ranks grow.
std::size_t cells_for(std::size_t ranks) {
  constexpr std::size_t cells_of_one_rank = 1024;
  return std::bit_floor(
      std::clamp<std::size_t>(cells_of_one_rank / ranks, 2, CpuScratch::most_cells));
}

}  // namespace

CpuScratch::CpuScratch(bootstrap::Bootstrap& bootstrap, const plan::CpuTopology& topology)
    : ranks_(bootstrap.size()),
      spacing_(2 * cache_line_bytes()),
      header_bytes_(round_up(std::max(offsetof(RoundHeader, packet) + plan::cpu_ll_capacity,
                                      sizeof(RoundHeader) + ranks_ * sizeof(Extent)),
                             page) +
                    spacing_),
      slot_bytes_(plan::cpu_slot_bytes(bootstrap.size())),
      mailbox_bytes_(plan::cpu_mailbox_bytes(bootstrap.size()) + spacing_),
      cells_(cells_for(ranks_)),
      long_block_bytes_(plan::cpu_block_bytes(topology)) {
  const std::size_t headers_at = round_up((1 + 2 * ranks_) * spacing_, page);
  const std::size_t slots_at = round_up(headers_at + 2 * ranks_ * header_bytes_, page);
  const std::size_t mailboxes_at = slots_at + 2 * ranks_ * slot_bytes_;
  const std::size_t channels_at = round_up(mailboxes_at + ranks_ * ranks_ * mailbox_bytes_, page);
  const std::size_t long_at = channels_at + ranks_ * ranks_ * channel_bytes();
  const std::size_t short_at = long_at + ranks_ * long_blocks * (long_block_bytes_ + spacing_);
  memory_ = bootstrap.share_memory(
      "allfold-scratch", short_at + ranks_ * short_blocks * (short_block_bytes + spacing_));
  base_ = memory_->data();
  headers_ = base_ + headers_at;
  slots_ = base_ + slots_at;
  mailboxes_ = base_ + mailboxes_at;
  channels_ = base_ + channels_at;
  long_blocks_ = base_ + long_at;
  short_blocks_ = base_ + short_at;
}

}  // namespace allfold::cpu
