#include "util/posix.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

rlim_t limit_of(decltype(RLIMIT_AS) resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

}  // namespace

void throw_system_error(std::string_view action) {
  const int number = errno;
  std::string message = concat("could not ", action, ": ", std::generic_category().message(number));
  if (number == EMFILE || number == ETOOMANYREFS) {
    throw OutOfDescriptors(
        concat(message, "; `ulimit -n` allows ", limit_of(RLIMIT_NOFILE), " descriptors"));
  }
  if (number == ENOMEM && limit_of(RLIMIT_AS) != RLIM_INFINITY) {
    message += concat("; `ulimit -v` allows ", format_bytes(limit_of(RLIMIT_AS)), " in all");
  }
  if (number == EFBIG)
    message += concat("; `ulimit -f` allows ", format_bytes(limit_of(RLIMIT_FSIZE)));
  throw ResourceError(message);
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

Descriptor make_memory_file(const char* name, std::size_t bytes) {
  const StandardDescriptorGuard guard;
  Descriptor file{memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!file) throw_system_error("create shared memory");
  grow_file(file.get(), bytes);
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) throw_system_error("seal shared memory");
  return file;
}

void grow_file(int fd, std::uint64_t bytes) {
  const std::string action = concat("reserve ", format_bytes(bytes), " of shared memory");
  // Past this limit the kernel would end the process with SIGXFSZ.
  if (bytes > limit_of(RLIMIT_FSIZE)) {
    errno = EFBIG;
    throw_system_error(action);
  }
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) throw_system_error(action);
}

std::uint64_t file_size(int fd) {
  struct stat facts {};
  if (fstat(fd, &facts) != 0) throw_system_error("inspect shared memory");
  return facts.st_size;
}

Mapping::Mapping(int fd, std::uint64_t offset, std::size_t bytes, Access access) {
  const int protection = access == Access::read ? PROT_READ : PROT_READ | PROT_WRITE;
  void* address = mmap(nullptr, bytes, protection, MAP_SHARED, fd, static_cast<off_t>(offset));
  if (address == MAP_FAILED) throw_system_error(concat("map ", format_bytes(bytes), " of memory"));
  data_ = static_cast<std::byte*>(address);
  size_ = bytes;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace allfold
