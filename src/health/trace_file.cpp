#include "health/trace_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "bootstrap/identity.hpp"
#include "core/collectives.hpp"
#include "util/clock.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::health {
namespace {

constexpr int trace_format = 1;
constexpr std::size_t header_bytes = 4096;

template <class Values, class Name>
std::vector<std::string> names_of(const Values& values, const Name& name_of) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const auto& value : values) names.emplace_back(name_of(value));
  return names;
}

/// Equal for processes whose steady clocks are.
std::string clock_id() {
  std::error_code absent;
  return concat(bootstrap::boot_id(), " ",
                std::filesystem::read_symlink("/proc/self/ns/time", absent).string());
}

std::string header_for(std::size_t capacity) {
  const auto by_name = [](auto value) { return name(value); };
  const std::int64_t wall_clock =
      std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  return JsonObject{}
      .add("allfold_trace", trace_format)
      .add("calls", capacity)
      .add("pid", getpid())
      .add("clock", clock_id())
      .add("opened", now_nanoseconds())
      .add("opened_wall", wall_clock)
      .add("kinds", names_of(collective_table, [](const CollectiveRow& row) { return row.name; }))
      .add("types", names_of(all_data_types, by_name))
      .add("ops", names_of(all_ops, by_name))
      .text();
}

}  // namespace

std::shared_ptr<TraceFile> TraceFile::open(const std::string& folder, int calls) {
  auto& [mutex, files] = per_process<Guarded<std::map<std::string, std::shared_ptr<TraceFile>>>>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<TraceFile>& file = files[folder];
  if (!file) file = std::make_shared<TraceFile>(folder, calls);
  return file;
}

TraceFile::TraceFile(const std::string& folder, int calls) : capacity_(calls) {
  const StandardDescriptorGuard guard;
  const std::string path = concat(folder, "/", getpid(), "-", to_hex(random_word()), ".aftrace");
  const std::string action = concat("write a trace in ", in_quotes(folder), " (ALLFOLD_TRACE)");
  std::error_code shows_in_open;
  std::filesystem::create_directories(folder, shows_in_open);
  file_ = Descriptor{::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  if (!file_) throw_system_error(action);
  // A full disk must show now, and not as a fault in the mapping.
  const std::size_t bytes = header_bytes + capacity_ * sizeof(TracedCall);
  if (const int error = posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes))) {
    unlink(path.c_str());
    errno = error;
    throw_system_error(action);
  }
  mapping_ = Mapping(file_.get(), 0, bytes, Mapping::Access::read_write);
  fcntl(file_.get(), F_SETFL, O_APPEND);
  header_for(capacity_).copy(reinterpret_cast<char*>(mapping_.data()), header_bytes);
}

TracedCall& TraceFile::place_of(std::uint64_t sequence) const {
  return reinterpret_cast<TracedCall*>(mapping_.data() + header_bytes)[sequence % capacity_];
}

std::uint64_t TraceFile::add(TracedCall call) {
  const std::lock_guard lock(mutex_);
  TracedCall& place = place_of(++calls_);
  call.sequence = 0;
  std::atomic_ref{place.sequence}.store(0, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  place = call;
  std::atomic_ref{place.sequence}.store(calls_, std::memory_order_release);
  return calls_;
}

void TraceFile::end(std::uint64_t sequence, std::int64_t time, std::uint8_t flags,
                    std::int64_t unawaited) {
  const std::lock_guard lock(mutex_);
  TracedCall& place = place_of(sequence);
  if (place.sequence != sequence) return;
  place.flags |= flags;
  place.unawaited_microseconds =
      static_cast<std::uint32_t>(std::min<std::int64_t>(unawaited / 1000, UINT32_MAX));
  place.end = time;
}

void TraceFile::note(const JsonObject& fields) noexcept try {
  const std::string line = fields.text() + "\n";
  const std::lock_guard lock(mutex_);
  [[maybe_unused]] const ssize_t written = write(file_.get(), line.data(), line.size());
} catch (const std::exception&) {
  // Like a full disk.
}

}  // namespace allfold::health
