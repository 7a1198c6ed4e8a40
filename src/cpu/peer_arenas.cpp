#include "cpu/peer_arenas.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::cpu {
namespace {

constexpr int most_ranks_passing_descriptors = 16;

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
    if (!view) views[inode] = view = std::make_shared<ArenaView>(fd);
    return view;
  }

  explicit ArenaView(int fd)
      : mapping_(std::make_shared<Mapping>(fd, 0, sizeof(ArenaHeader), Mapping::Access::read)) {}

  /// All of the file as it is now.
  std::shared_ptr<const Mapping> map() {
    const std::lock_guard lock(mutex_);
    const std::uint64_t bytes = reinterpret_cast<const ArenaHeader*>(mapping_->data())->bytes;
    if (bytes > mapping_->size()) mapping_ = std::make_shared<Mapping>(*mapping_, bytes);
    return mapping_;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<const Mapping> mapping_;
};

PeerArenas::PeerArenas(bootstrap::Bootstrap& bootstrap, const health::Team& team,
                       const CpuScratch& scratch)
    : team_(team), scratch_(scratch) {
  const auto own_ranks = std::ranges::count(bootstrap.processes(), process_token());
  if (own_ranks == team.size()) return;
  own_ = SharedArena::of_this_process();
  if (team.size() > most_ranks_passing_descriptors) {
    const struct stat facts = facts_of(own_->fd());
    files_ = bootstrap.all_gather(ArenaFile{getpid(), own_->fd(), facts.st_dev, facts.st_ino});
    return;
  }
  views_.resize(team.size(), own_ranks > 1 ? ArenaView::of(own_->fd()) : nullptr);
  bootstrap.share_descriptors(
      own_->fd(), [&](int rank, Descriptor file) { views_[rank] = ArenaView::of(file.get()); });
}

std::optional<std::uint64_t> PeerArenas::offset_of(const void* data, std::size_t bytes) {
  answer_requests();
  const auto offset = own_ ? own_->offset_of(data, bytes) : std::nullopt;
  if (!offset || files_.empty()) return offset;
  std::atomic<std::int32_t>& readers = scratch_.wait_status(team_.rank()).arena_readers;
  if (readers.load() == team_.size()) return offset;
  if (readers.load() == 0) {
    readers.store(1);
    ++scratch_.arena_requests();
  }
  return std::nullopt;
}

void PeerArenas::open_requested() {
  seen_requests_ = scratch_.arena_requests().load();
  views_.resize(files_.size());
  for (int rank = 0; rank < std::ssize(files_); ++rank) {
    std::atomic<std::int32_t>& readers = scratch_.wait_status(rank).arena_readers;
    if (rank == team_.rank() || views_[rank] || readers.load() == 0) continue;
    if (const Descriptor file = open_file_of(rank)) {
      views_[rank] = ArenaView::of(file.get());
      ++readers;
    }
  }
}

Descriptor PeerArenas::open_file_of(int rank) const {
  const auto [pid, fd, device, inode] = files_[rank];
  const StandardDescriptorGuard guard;
  // After a death the pid may be some other process's, whose file must not even be opened.
  const Descriptor name{open(concat("/proc/", pid, "/fd/", fd).c_str(), O_PATH | O_CLOEXEC)};
  if (!name) return {};
  const struct stat facts = facts_of(name.get());
  if (facts.st_dev != device || facts.st_ino != inode) return {};
  return Descriptor{open(concat("/proc/self/fd/", name.get()).c_str(), O_RDONLY | O_CLOEXEC)};
}

std::shared_ptr<const Mapping> PeerArenas::map(int rank) const {
  return rank < std::ssize(views_) && views_[rank] ? views_[rank]->map() : nullptr;
}

}  // namespace allfold::cpu
