// Finds boards through the descriptors listed in /proc, and reads them without their owners' help.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "bootstrap/shared_memory.hpp"
#include "health/board.hpp"
#include "health/board_file.hpp"
#include "health/diagnosis.hpp"
#include "health/naming.hpp"
#include "health/statistics.hpp"
#include "util/clock.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace health {
namespace {

namespace fs = std::filesystem;

/// Processes come and go while they are listed, and other users' are closed.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

bool is_board(const fs::path& descriptor) {
  std::error_code error;
  return fs::read_symlink(descriptor, error)
      .string()
      .starts_with(concat("/memfd:", board_file_name, " "));
}

bool is_stopped(int pid) {
  std::string line;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), line);
  const std::size_t name_end = line.rfind(") ");
  return name_end != line.npos && (line[name_end + 2] == 'T' || line[name_end + 2] == 't');
}

CallRecord record_of(const PostedCall& call) { return {call.number, describe(call.signature)}; }

RankStatus read_rank(const Board& board, int rank, std::optional<int> pid) {
  const RankSlot& slot = board.slot(rank);
  RankStatus status;
  status.rank = rank;
  const RankIdentity identity = slot.identity.load();
  status.global_rank = identity.job != 0 ? identity.global_rank : rank;
  status.host = identity.host;
  status.host_name = identity.host_name.str();
  status.own_pid = slot.pid;
  status.pid = pid.value_or(0);
  const int device = slot.device;
  status.device = name(device < 0 ? Device::cpu() : Device::cuda(device));
  for (const PostedCall& call : slot.history.calls()) status.last_calls.push_back(record_of(call));
  const auto presence = static_cast<Presence>(slot.left.load());
  const int owner = board.header().owner;
  if (owner != 0 && owner != rank + 1) {
    status.pid = 0;
    if (presence == Presence::present) {
      status.state = "remote";
      return status;
    }
  }
  if (presence != Presence::present || !pid) {
    status.state = presence == Presence::left ? "left" : "dead";
    return status;
  }
  status.state = "running";
  if (const auto wait = slot.wait.load(board.size())) {
    status.state = "waiting";
    status.waiting_in = record_of(wait->call);
    status.waited_seconds = to_seconds(now_nanoseconds() - wait->since);
    status.waiting_for = wait->awaited;
  } else if (const PolledWait polling = slot.polling.load(); polling.since > 0) {
    status.state = "waiting";
    status.waiting_in = {{0, polling.is_shrink != 0 ? "shrink" : "recv"}};
    status.waited_seconds = to_seconds(now_nanoseconds() - polling.since);
    if (polling.peer >= 0 && polling.peer < board.size())
      status.waiting_for = {static_cast<int>(polling.peer)};
  }
  if (is_stopped(*pid)) status.state = "stopped";
  return status;
}

bool is_live(const RankStatus& rank) {
  return rank.state != "left" && rank.state != "dead" && rank.state != "remote";
}

/// Across hosts, each rank has a replica that knows its own state best.
void merge_replica(JobStatus& all, const JobStatus& replica) {
  all.is_used |= replica.is_used;
  for (const RankStatus& rank : replica.ranks) {
    if (!is_live(rank) || rank.rank >= std::ssize(all.ranks)) continue;
    all.ranks[rank.rank] = rank;
    RankStatistics& known = all.statistics.ranks[rank.rank];
    const RankStatistics& own = replica.statistics.ranks[rank.rank];
    known.calls = own.calls;
    known.bytes = own.bytes;
    known.waiting_seconds = own.waiting_seconds;
  }
}

}  // namespace

std::optional<JobStatus> read_job(std::span<std::byte> memory,
                                  const std::function<std::optional<int>(int, int)>& find_pid) {
  if (memory.size() < sizeof(BoardHeader)) return std::nullopt;
  const BoardHeader& header = Board(memory.data(), 0, false).header();
  if (header.layout.load() != BoardHeader::current_layout) return std::nullopt;
  const int size = header.size;
  const int owner = header.owner;
  if (size < 1 || size > max_ranks || owner < 0 || owner > size ||
      Board::bytes(size, owner != 0) > memory.size())
    return std::nullopt;

  const Board board(memory.data(), size, owner != 0);
  const int reader = std::max(owner - 1, 0);
  const RankIdentity identity = board.slot(reader).identity.load();
  JobStatus job;
  job.name = to_hex(header.job);
  job.group = group_name(board, reader);
  job.job = to_hex(identity.job != 0 ? identity.job : header.job);
  if (identity.parent != 0) job.parent = to_hex(identity.parent);
  job.statistics = read_statistics(board);
  std::optional<Error> failure = board.failure();
  for (int rank = 0; rank < size && !failure; ++rank) failure = board.failure_of(rank);
  if (failure) job.error = with_names(board, reader, *failure).what();
  for (int rank = 0; rank < size; ++rank) {
    job.ranks.push_back(read_rank(board, rank, find_pid(rank, board.slot(rank).pid)));
    job.is_used |=
        job.statistics.ranks[rank].calls != 0 || board.slot(rank).counts.has_captured != 0;
  }
  return job;
}

}  // namespace health

std::vector<JobStatus> live_jobs() {
  using namespace health;
  const StandardDescriptorGuard guard;
  std::map<std::string, JobStatus> found;
  // Each rank of a host holds the same board.
  std::set<std::uint64_t> shared_boards;
  const auto look = [&](const bootstrap::SharedMemory& memory) {
    const BoardHeader& header = Board(memory.data(), 0, false).header();
    if (header.owner == 0 && !shared_boards.insert(header.job).second) return;
    const auto job = read_job({memory.data(), memory.size()}, [&](int rank, int posted_pid) {
      const std::optional<int> pid = memory.lock_holder(rank);
      return !pid && posted_pid == getpid() ? posted_pid : pid;
    });
    // A forked child keeps the board of a job that is over.
    if (!job || std::ranges::none_of(job->ranks, is_live)) return;
    merge_replica(found.try_emplace(job->name, *job).first->second, *job);
  };
  for (const auto& process : entries_of("/proc")) {
    if (!parse_number<int>(process.filename().string())) continue;
    for (const auto& descriptor : entries_of(process / "fd")) {
      if (!is_board(descriptor)) continue;
      bootstrap::SharedMemory::peek(descriptor,
                                    [&](const auto& file) { for_each_board(file, look); });
    }
  }
  std::vector<JobStatus> jobs;
  jobs.reserve(found.size());
  for (auto& [name, job] : found) jobs.push_back(std::move(job));
  return jobs;
}

}  // namespace allfold
