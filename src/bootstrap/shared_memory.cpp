#include "bootstrap/shared_memory.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// By device and inode.
using Attached = Guarded<std::map<std::pair<dev_t, ino_t>, std::weak_ptr<SharedMemory>>>;

struct flock byte_of(int rank) {
  struct flock range {};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = rank;
  range.l_len = 1;
  return range;
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::attach(Descriptor file, std::size_t bytes, File use) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) throw_system_error("inspect shared memory");
  if (static_cast<std::size_t>(facts.st_size) != bytes) {
    throw MismatchError(concat("set-up: rank 0 made ", facts.st_size,
                               " bytes of shared memory where ", bytes, " were expected"),
                        {0});
  }
  auto& [mutex, files] = per_process<Attached>();
  const std::lock_guard lock(mutex);
  std::erase_if(files, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<SharedMemory>& entry = files[{facts.st_dev, facts.st_ino}];
  if (auto known = entry.lock()) {
    const Descriptor duplicate = std::move(file);
    return known;
  }
  auto made = std::make_shared<SharedMemory>(std::move(file), bytes, Mapping::Access::read_write);
  if (use == File::closed) made->file_ = {};
  entry = made;
  return made;
}

void SharedMemory::peek(const std::string& path,
                        const std::function<void(const SharedMemory&)>& look) {
  auto& [mutex, files] = per_process<Attached>();
  const std::lock_guard lock(mutex);
  const StandardDescriptorGuard guard;
  // A descriptor that only names the file pins it, and closing it drops no lock.
  const Descriptor name{open(path.c_str(), O_PATH | O_CLOEXEC)};
  struct stat facts {};
  if (!name || fstat(name.get(), &facts) != 0 || !S_ISREG(facts.st_mode)) return;
  const auto found = files.find({facts.st_dev, facts.st_ino});
  if (const auto known = found == files.end() ? nullptr : found->second.lock()) return look(*known);

  Descriptor file{open(concat("/proc/self/fd/", name.get()).c_str(), O_RDONLY | O_CLOEXEC)};
  const int seals = file ? fcntl(file.get(), F_GET_SEALS) : -1;
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || facts.st_size == 0) return;
  look(SharedMemory(std::move(file), facts.st_size, Mapping::Access::read));
}

SharedMemory::SharedMemory(Descriptor file, std::size_t bytes, Mapping::Access access)
    : file_(std::move(file)), mapping_(file_.get(), 0, bytes, access) {}

void SharedMemory::lock(int rank) const {
  struct flock range = byte_of(rank);
  if (fcntl(fd(), F_SETLK, &range) != 0) throw_system_error("lock shared memory");
}

std::optional<int> SharedMemory::lock_holder(int rank) const {
  struct flock range = byte_of(rank);
  // Without an answer the rank counts as alive: the timeout still bounds the wait.
  if (fcntl(fd(), F_GETLK, &range) != 0) return 0;
  if (range.l_type == F_UNLCK) return std::nullopt;
  return std::max(range.l_pid, 0);
}

}  // namespace allfold::bootstrap
