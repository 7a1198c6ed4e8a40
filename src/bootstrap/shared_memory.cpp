#include "bootstrap/shared_memory.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// By device and inode.
using Attached = Guarded<std::map<std::pair<dev_t, ino_t>, std::weak_ptr<SharedMemory>>>;

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::attach(Descriptor file, std::size_t bytes) {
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

}  // namespace allfold::bootstrap
