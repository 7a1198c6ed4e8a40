#include "gpu/runtime/wait_reader.hpp"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "gpu/memory/deferred_free.hpp"
#include "util/process.hpp"

namespace allfold::gpu {

static_assert(protocol::shortest_logged_period == health::Counters::shortest_period);

/// The log of one global rank on one GPU. A rank with more communicators than keys has several.
class SharedWaitLog {
 public:
  SharedWaitLog(const GpuDevice& gpu, std::shared_ptr<health::WaitClock> rank)
      : gpu(gpu),
        rank(std::move(rank)),
        ring_(allocate_pinned(gpu, sizeof(protocol::WaitRing))),
        head_(allocate_on(gpu, sizeof(protocol::WaitLogHead))) {
    const protocol::WaitLogHead start{.keys = {}, .records = 0, .ring = &ring()};
    gpu.copy(head(), &start, sizeof start, "fill scratch memory");
  }

  [[nodiscard]] protocol::WaitRing& ring() const {
    return *reinterpret_cast<protocol::WaitRing*>(ring_.get());
  }
  [[nodiscard]] protocol::WaitLogHead* head() const {
    return reinterpret_cast<protocol::WaitLogHead*>(head_.get());
  }

  const GpuDevice& gpu;
  const std::shared_ptr<health::WaitClock> rank;
  /// A bit for each key.
  std::atomic<std::uint32_t> keys_in_use{0};

 private:
  std::shared_ptr<std::byte> ring_;
  std::shared_ptr<std::byte> head_;
};

namespace {

std::shared_ptr<SharedWaitLog> join_wait_log(const GpuDevice& gpu,
                                             const std::shared_ptr<health::WaitClock>& rank,
                                             std::uint32_t& index) {
  auto& [mutex, logs] = per_process<Guarded<std::vector<std::weak_ptr<SharedWaitLog>>>>();
  const std::lock_guard lock(mutex);
  std::erase_if(logs, [](const auto& each) { return each.expired(); });
  std::shared_ptr<SharedWaitLog> found;
  for (const auto& each : logs) {
    const auto log = each.lock();
    if (!found && log && &log->gpu == &gpu && log->rank == rank &&
        std::cmp_less(std::countr_one(log->keys_in_use.load()), protocol::wait_log_keys))
      found = log;
  }
  if (!found) logs.push_back(found = std::make_shared<SharedWaitLog>(gpu, rank));
  index = std::countr_one(found->keys_in_use.load());
  found->keys_in_use |= 1U << index;
  return found;
}

}  // namespace

std::int64_t WaitReader::MergedWaits::add(const protocol::WaitRecord& record) {
  const auto added = static_cast<std::int64_t>(record.end - std::max(record.begin, until));
  until = std::max(until, record.end);
  return std::max<std::int64_t>(added, 0);
}

void WaitReader::CollectiveWaits::trim(protocol::WaitRecord& record) {
  const auto end = static_cast<std::int64_t>(record.end);
  const std::int64_t begin = end - merged.add(record);
  record.begin = begin + bursts.hidden(marks.place_of(record.source.mark), begin, end);
}

WaitReader::WaitReader(const health::Team& team, const GpuDevice& gpu, std::uint32_t first_epoch,
                       bool meet_on_host)
    : team_(team),
      counters_(team.monitor().counters()),
      meet_on_host_(meet_on_host),
      log_(join_wait_log(gpu, counters_.clock(), index_)) {
  gpu.copy(key(), &first_epoch, sizeof first_epoch, "fill scratch memory");
  gpu.copy(&position_, &log_->head()->records, sizeof position_, "read scratch memory");
  counters_.set_complete_until(now_nanoseconds());
}

WaitReader::~WaitReader() {
  log_->keys_in_use &= ~(1U << index_);
  counters_.set_complete_until(0);
}

std::uint32_t* WaitReader::key() const { return &log_->head()->keys[index_]; }

protocol::ReadyMark WaitReader::ready_mark(std::uint32_t burst, std::uint32_t number) const {
  return {log_->head(), {static_cast<std::uint16_t>(index_), -1, 0, 0, number, burst}};
}

std::vector<protocol::WaitRecord> WaitReader::collect() {
  const std::int64_t now = now_nanoseconds();
  std::vector<protocol::WaitRecord> own_marks;
  while (const auto record = log_->ring().take(position_)) {
    if (record->source.burst == 0) {
      take(*record);
      continue;
    }
    collectives_[record->source.key_index].marks.add(*record);
    if (record->source.key_index == index_) own_marks.push_back(*record);
  }
  // Across hosts, what has held a collective up goes with that one's own record.
  if (!team_.monitor().is_replica()) flush();
  counters_.set_complete_until(now);
  return own_marks;
}

void WaitReader::take(protocol::WaitRecord record) {
  const bool is_own = record.source.key_index == index_;
  if (is_own) counters_.set_replayed(record.replays.calls, record.replays.bytes);
  if (meet_on_host_ && record.source.is_replayed == 0) return;
  if (record.source.peer < 0) collectives_[record.source.key_index].trim(record);
  const auto waited = static_cast<std::int64_t>(record.end - record.begin);
  const std::int64_t added = all_.add(record);
  counters_.add_waited_anywhere(added);
  const auto key = is_own && record.collective != 0
                       ? static_cast<std::uint32_t>(record.collective - 1)
                       : record.keys[index_];
  if (key != key_) flush();
  key_ = key;
  if (!is_own || record.source.peer >= 0) {
    held_up_ += added;
    if (is_own)
      counters_.add_message_wait(record.source.is_remote != 0
                                     ? record.source.peer
                                     : team_.in_communicator(record.source.peer),
                                 added);
  } else if (record.collective == 0) {
    waited_ += waited;
  } else if (record.previous_end != 0) {
    const auto work =
        static_cast<std::int64_t>(record.begin - record.previous_end) - std::exchange(held_up_, 0);
    counters_.add_arrival(record.collective, waited, std::max<std::int64_t>(work, 0));
  }
}

void WaitReader::flush() {
  if (held_up_ != 0) counters_.add_held_up(key_, std::exchange(held_up_, 0));
  if (waited_ != 0) counters_.add_wait(key_, std::exchange(waited_, 0));
}

}  // namespace allfold::gpu
