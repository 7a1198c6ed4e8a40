#include "util/posix.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

rlim_t limit_of(decltype(RLIMIT_AS) resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

/// Never destroyed, since threads may close sockets during exit.
Guarded<std::vector<int>>& open_sockets() {
  static auto* all = new Guarded<std::vector<int>>;
  return *all;
}

[[maybe_unused]] const int socket_fork_handler =
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int fd : open_sockets().value) close(fd);
                     open_sockets().value.clear();
                     open_sockets().mutex.unlock();
                   });

}  // namespace

void Error::raise() const {
  switch (kind_) {
    case ErrorKind::invalid_argument: throw InvalidArgumentError(what(), ranks_, call_);
    case ErrorKind::usage: throw UsageError(what(), ranks_, call_);
    case ErrorKind::mismatch: throw MismatchError(what(), ranks_, call_);
    case ErrorKind::peer_lost: throw PeerLostError(what(), ranks_, call_);
    case ErrorKind::timeout: throw TimeoutError(what(), ranks_, call_);
    case ErrorKind::aborted: throw AbortedError(what(), ranks_, call_);
    case ErrorKind::resource: throw ResourceError(what(), ranks_, call_);
    case ErrorKind::cuda: throw CudaError(what(), ranks_, call_);
    case ErrorKind::non_finite: throw NonFiniteError(what(), ranks_, call_);
    case ErrorKind::divergence: throw DivergenceError(what(), ranks_, call_);
  }
  throw Error(*this);
}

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

Socket::Socket(const std::function<int()>& open) : owner_(process_token()) {
  const StandardDescriptorGuard guard;
  const std::lock_guard lock(open_sockets().mutex);
  std::vector<int>& fds = open_sockets().value;
  fds.emplace_back();
  fd_ = fds.back() = open();
  if (fd_ < 0) fds.pop_back();
}

Socket::~Socket() {
  if (fd_ < 0 || owner_ != process_token()) return;
  const std::lock_guard lock(open_sockets().mutex);
  std::erase(open_sockets().value, fd_);
  close(fd_);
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

Mapping::Mapping(const Mapping& other, std::size_t bytes) {
  void* address = mremap(other.data_, 0, bytes, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) throw_system_error(concat("map ", format_bytes(bytes), " of memory"));
  data_ = static_cast<std::byte*>(address);
  size_ = bytes;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace allfold
