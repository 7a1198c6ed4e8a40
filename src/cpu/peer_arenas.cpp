#include "cpu/peer_arenas.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::cpu {
namespace {

/// Up to this many ranks always pass descriptors.
constexpr int few_ranks = 8;
/// Up to this many do if /proc is closed to them. More stage what they would read in place.
constexpr int most_ranks_passing_descriptors = 64;

struct stat facts_of(int fd) {
  struct stat facts {};
  if (fstat(fd, &facts) != 0) throw_system_error("inspect a rank's memory");
  return facts;
}

}  // namespace

/// An arena as its importers see it. A process has one view of each, for all its communicators.
class ArenaView {
 public:
  static std::shared_ptr<ArenaView> of(int fd) {
    const ino_t inode = facts_of(fd).st_ino;
    auto& [mutex, views] = per_process<Guarded<std::map<ino_t, std::weak_ptr<ArenaView>>>>();
    const std::lock_guard lock(mutex);
    std::erase_if(views, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<ArenaView> view = views[inode].lock();
    if (!view) views[inode] = view = std::make_shared<ArenaView>();
    return view;
  }

  void keep(Descriptor file) {
    const std::lock_guard lock(mutex_);
    if (!file_) file_ = std::move(file);
  }

  /// All of the file as it is now. Without `fd`, it uses the descriptor that it keeps.
  std::shared_ptr<const Mapping> map(int fd = -1) {
    const std::lock_guard lock(mutex_);
    if (fd < 0) fd = file_.get();
    if (const std::uint64_t bytes = file_size(fd); bytes > mapping_->size())
      mapping_ = std::make_shared<Mapping>(fd, 0, bytes, Mapping::Access::read);
    return mapping_;
  }

 private:
  std::mutex mutex_;
  Descriptor file_;
  std::shared_ptr<const Mapping> mapping_ = std::make_shared<Mapping>();
};

PeerArenas::PeerArenas(bootstrap::Bootstrap& bootstrap, const health::Team& team) : team_(team) {
  if (std::ranges::count(bootstrap.processes(), process_token()) == team.size()) return;
  own_ = SharedArena::of_this_process();
  views_.resize(team.size());
  if (team.size() > few_ranks && find_files(bootstrap)) return;
  files_.clear();
  if (team.size() > most_ranks_passing_descriptors) {
    own_.reset();
    return;
  }
  bootstrap.share_descriptors(own_->fd(), [&](int rank, Descriptor file) {
    views_[rank] = ArenaView::of(file.get());
    views_[rank]->keep(std::move(file));
  });
}

// If each rank may open the next one's, all have the same user and the same pids for each other.
bool PeerArenas::find_files(bootstrap::Bootstrap& bootstrap) {
  const struct stat facts = facts_of(own_->fd());
  files_ = bootstrap.all_gather(ArenaFile{getpid(), own_->fd(), facts.st_dev, facts.st_ino});
  const std::uint8_t can_open = open_file_of((team_.rank() + 1) % team_.size()) ? 1 : 0;
  return std::ranges::count(bootstrap.all_gather(can_open), 0) == 0;
}

Descriptor PeerArenas::open_file_of(int rank) const {
  const auto [pid, fd, device, inode] = files_[rank];
  const StandardDescriptorGuard guard;
  // After a death the pid may be some other process's, whose file must not even be opened.
  const Descriptor name{open(concat("/proc/", pid, "/fd/", fd).c_str(), O_PATH | O_CLOEXEC)};
  if (!name) return {};
  if (const struct stat facts = facts_of(name.get());
      facts.st_dev != device || facts.st_ino != inode) {
    errno = ENOENT;
    return {};
  }
  return Descriptor{open(concat("/proc/self/fd/", name.get()).c_str(), O_RDONLY | O_CLOEXEC)};
}

std::shared_ptr<const Mapping> PeerArenas::map(int rank) {
  if (!own_) return nullptr;
  std::shared_ptr<ArenaView>& view = views_[rank];
  const bool is_own = team_.same_process(rank);
  if (!is_own && files_.empty()) return view->map();
  const Descriptor file = is_own ? Descriptor{} : open_file_of(rank);
  if (!is_own && !file) fail_to_open(rank);
  const int fd = is_own ? own_->fd() : file.get();
  if (!view) view = ArenaView::of(fd);
  return view->map(fd);
}

// A process that is ending loses its entries in /proc a moment before it is seen to be lost.
void PeerArenas::fail_to_open(int rank) const {
  const int reason = errno;
  const int owner = team_.in_communicator(rank);
  const Clock::time_point deadline = deadline_after(Seconds{0.5});
  poll_until(growing_sleeps, [&] { return team_.is_lost(rank) || Clock::now() >= deadline; });
  health::Monitor& monitor = team_.monitor();
  if (team_.is_lost(rank)) monitor.fail(monitor.loss_error({owner}, monitor.latest_call()));
  monitor.throw_if_failed();
  errno = reason;
  throw_system_error(concat("open the memory of rank ", owner, " through /proc"));
}

}  // namespace allfold::cpu
