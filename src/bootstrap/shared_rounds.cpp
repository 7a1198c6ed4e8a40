#include "bootstrap/shared_rounds.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <map>

#include "bootstrap/messages.hpp"
#include "bootstrap/polling.hpp"
#include "core/signature.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// The state's upper half counts the complete rounds, and its lower half is the cause of failure:
/// 0 for none, or a rank's number with one of these flags.
constexpr std::uint32_t one_round = 1U << 16U;
constexpr std::uint32_t cause_is_loss = 1U << 15U;
constexpr std::uint32_t cause_is_error = 1U << 14U;
static_assert(max_ranks <= cause_is_error);

std::uint32_t cause_in(std::uint32_t state) { return state % one_round; }
std::uint16_t rounds_in(std::uint32_t state) { return static_cast<std::uint16_t>(state >> 16U); }

}  // namespace

struct alignas(64) RoundsHeader {
  /// A futex.
  std::atomic<std::uint32_t> state;
  /// If not 0, it takes the place of any other cause.
  std::atomic<std::uint32_t> explanation;
  /// Both wrap round at the number of ranks.
  std::atomic<std::uint32_t> arrivals, file_passes;
  /// By the round's parity, as all that a rank may still read while another begins the next round.
  std::array<std::atomic<std::uint32_t>, 2> record_bytes;
  std::atomic<std::uint64_t> server_heartbeat;
  SharedScan lock_tests;
};

struct RecordPlace {
  std::uint32_t offset;
  std::uint32_t bytes;
};

struct RoundsEntry {
  /// Its `process_token()`, once it holds its lock.
  std::atomic<std::uint64_t> process;
  std::atomic<std::uint16_t> posted_round;
  std::uint32_t error_bytes;
  std::array<RecordPlace, 2> records;
};

/// The header, an entry for each rank, the records of two rounds, and an error for each rank. Only
/// the pages that are written cost anything.
class RoundsLayout {
 public:
  static std::size_t bytes(int size) {
    return sizeof(RoundsHeader) +
           size * (sizeof(RoundsEntry) + 2 * max_data_bytes + max_message_bytes);
  }

  RoundsLayout(const RoundFiles& files, int size) : base_(files.memory.data()), size_(size) {}

  [[nodiscard]] RoundsHeader& header() const { return *reinterpret_cast<RoundsHeader*>(base_); }
  [[nodiscard]] RoundsEntry& entry(int rank) const {
    return reinterpret_cast<RoundsEntry*>(&header() + 1)[rank];
  }
  [[nodiscard]] std::span<std::byte> records(std::uint32_t round) const {
    const std::size_t length = size_ * max_data_bytes;
    return {after_entries() + round % 2 * length, length};
  }
  [[nodiscard]] std::span<std::byte> error(int rank) const {
    return {after_entries() + 2 * max_data_bytes * size_ + rank * max_message_bytes,
            max_message_bytes};
  }

 private:
  [[nodiscard]] std::byte* after_entries() const {
    return base_ + sizeof(RoundsHeader) + size_ * sizeof(RoundsEntry);
  }

  std::byte* base_;
  int size_;
};

namespace {

bool fits(RecordPlace place, std::span<const std::byte> records) {
  return place.bytes <= max_data_bytes && place.offset <= records.size() - place.bytes;
}

/// True for the last of `size` callers.
bool count_up_to(std::atomic<std::uint32_t>& count, int size) {
  if (std::cmp_not_equal(++count, size)) return false;
  count.store(0);
  return true;
}

void wake_sleepers(std::atomic<std::uint32_t>& state) {
  syscall(SYS_futex, &state, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

/// What this process holds under `key`, or else what `make` returns.
template <class Make>
std::shared_ptr<const RoundFiles> find_or_make(std::uint64_t key, const Make& make) {
  auto& [mutex, held] =
      per_process<Guarded<std::map<std::uint64_t, std::weak_ptr<const RoundFiles>>>>();
  const std::lock_guard lock(mutex);
  std::erase_if(held, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<const RoundFiles>& entry = held[key];
  std::shared_ptr<const RoundFiles> files = entry.lock();
  if (!files) entry = files = make();
  return files;
}

std::shared_ptr<const RoundFiles> map_files(std::uint64_t key, FileQueue queue, Descriptor file,
                                            int size) {
  const std::size_t bytes = RoundsLayout::bytes(size);
  if (!file || file_size(file.get()) != bytes)
    throw PeerLostError("set-up: the first rank to arrive has sent no usable memory");
  return std::make_shared<const RoundFiles>(RoundFiles{
      key, std::move(queue), SharedMemory(std::move(file), bytes, Mapping::Access::read_write)});
}

}  // namespace

std::shared_ptr<const RoundFiles> RoundFiles::create(int size) {
  const std::uint64_t key = random_word();
  return find_or_make(key, [&] {
    FileQueue queue;
    Descriptor file = make_memory_file("allfold-set-up", RoundsLayout::bytes(size));
    queue.push(file.get());
    return map_files(key, std::move(queue), std::move(file), size);
  });
}

std::shared_ptr<const RoundFiles> RoundFiles::open(int size, std::uint64_t key,
                                                   const Descriptor& back,
                                                   const Descriptor& front) {
  return find_or_make(key, [&] {
    FileQueue queue(back, front);
    Descriptor file = queue.peek();
    return map_files(key, std::move(queue), std::move(file), size);
  });
}

SharedRounds::SharedRounds(std::shared_ptr<const RoundFiles> files, int size, int rank)
    : files_(std::move(files)), size_(size), rank_(rank) {
  files_->memory.lock(rank_);
  layout().entry(rank_).process.store(process_token());
  pass_file();
}

RoundsLayout SharedRounds::layout() const { return {*files_, size_}; }

bool SharedRounds::has_joined(int rank) const { return layout().entry(rank).process.load() != 0; }

void SharedRounds::post(std::span<const std::byte> record) {
  const std::span<std::byte> records = layout().records(++round_);
  const auto bytes = static_cast<std::uint32_t>(record.size());
  const RecordPlace place{layout().header().record_bytes[round_ % 2].fetch_add(bytes), bytes};
  if (!fits(place, records)) throw lost_in_set_up(rank_);
  std::ranges::copy(record, records.begin() + place.offset);
  RoundsEntry& own = layout().entry(rank_);
  own.records[round_ % 2] = place;
  own.posted_round.store(static_cast<std::uint16_t>(round_));
}

void SharedRounds::arrive() {
  RoundsHeader& header = layout().header();
  if (!count_up_to(header.arrivals, size_)) return;
  header.record_bytes[(round_ + 1) % 2].store(0);
  std::uint32_t unfailed = (round_ - 1) * one_round;
  header.state.compare_exchange_strong(unfailed, round_ * one_round);
  wake_sleepers(header.state);
}

bool SharedRounds::is_complete() const {
  return rounds_in(layout().header().state.load()) == static_cast<std::uint16_t>(round_);
}

std::vector<std::span<const std::byte>> SharedRounds::records() const {
  const std::span<const std::byte> bytes = layout().records(round_);
  std::vector<std::span<const std::byte>> records(size_);
  for (int rank = 0; rank < size_; ++rank) {
    const RecordPlace place = layout().entry(rank).records[round_ % 2];
    if (!fits(place, bytes)) throw lost_in_set_up(rank);
    records[rank] = bytes.subspan(place.offset, place.bytes);
  }
  return records;
}

void SharedRounds::sleep(std::chrono::nanoseconds limit) const {
  const timespec time{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  syscall(SYS_futex, &layout().header().state, FUTEX_WAIT, (round_ - 1) * one_round, &time, nullptr,
          0);
}

std::vector<int> SharedRounds::missing_ranks() const {
  const auto round = static_cast<std::uint16_t>(rounds_in(layout().header().state.load()) + 1);
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (layout().entry(rank).posted_round.load() == static_cast<std::uint16_t>(round - 1))
      ranks.push_back(rank);
  }
  return ranks;
}

void SharedRounds::pass_file() const {
  if (count_up_to(layout().header().file_passes, size_)) files_->queue.pop();
}

bool SharedRounds::has_failed() const { return cause_in(layout().header().state.load()) != 0; }

std::optional<Error> SharedRounds::failure() const {
  const std::uint32_t cause = cause_in(layout().header().state.load());
  if (cause == 0) return std::nullopt;
  const int rank = std::min(static_cast<int>(cause % cause_is_error), size_ - 1);
  if ((cause & cause_is_error) == 0) return lost_in_set_up(rank);
  const std::size_t bytes = layout().entry(rank).error_bytes;
  ByteReader in(layout().error(rank).first(std::min(bytes, max_message_bytes)));
  Error error = get_error(in);
  if (in.flaw() != nullptr) return lost_in_set_up(rank);
  return error;
}

void SharedRounds::write_error(const Error& error) {
  if (has_written_error_) return;
  std::vector<std::byte> bytes;
  put_error(bytes, error);
  bytes.resize(std::min(bytes.size(), max_message_bytes));
  std::ranges::copy(bytes, layout().error(rank_).begin());
  layout().entry(rank_).error_bytes = static_cast<std::uint32_t>(bytes.size());
  has_written_error_ = true;
}

void SharedRounds::fail(const Error& error) {
  if (has_failed()) return;
  write_error(error);
  fail_for(cause_is_error | rank_);
}

void SharedRounds::report_lost(int rank) const noexcept { fail_for(cause_is_loss | rank); }

void SharedRounds::explain_failure_by(const Error& error) {
  write_error(error);
  layout().header().explanation.store(cause_is_error | rank_);
}

void SharedRounds::fail_for(std::uint32_t cause) const noexcept {
  RoundsHeader& header = layout().header();
  if (const std::uint32_t better = cause_in(header.explanation.load()); better != 0) cause = better;
  for (std::uint32_t state = header.state.load(); cause_in(state) == 0;) {
    if (header.state.compare_exchange_weak(state, state | cause))
      return wake_sleepers(header.state);
  }
}

void SharedRounds::look_for_deaths() const {
  layout().header().lock_tests.help(size_, inspection_period_for(size_) / 2, [&](int rank) {
    const std::uint64_t process = layout().entry(rank).process.load();
    if (process != 0 && process != process_token() && !files_->memory.lock_holder(rank))
      report_lost(rank);
  });
}

std::atomic<std::uint64_t>& SharedRounds::server_heartbeat() const {
  return layout().header().server_heartbeat;
}

}  // namespace allfold::bootstrap
