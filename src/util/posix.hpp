// Owners for descriptors, sockets and mappings, and errors for failed system calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "allfold/error.hpp"

namespace allfold {

/// Lets the caller that knows how many descriptors it needs say so.
class OutOfDescriptors : public ResourceError {
 public:
  using ResourceError::ResourceError;
};

/// Throws ResourceError for `errno`: "could not <action>: <reason>", and the limit that was hit.
[[noreturn]] void throw_system_error(std::string_view action);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_ = -1;
};

/// Owns a socket that no forked child keeps. A child's copy would hold the socket's name, and hide
/// its owner's death from the other end.
class Socket {
 public:
  Socket() = default;
  /// `open` returns a descriptor, or -1 and sets `errno`. It must not wait.
  explicit Socket(const std::function<int()>& open);
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)), owner_(other.owner_) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(owner_, other.owner_);
    return *this;
  }
  ~Socket();

  explicit operator bool() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_ = -1;
  std::uint64_t owner_ = 0;
};

/// A file in memory with no name in any file system: nothing outlives its last user, and the
/// size of /dev/shm does not matter. It can grow but never shrink, so a mapping never faults.
Descriptor make_memory_file(const char* name, std::size_t bytes);

void grow_file(int fd, std::uint64_t bytes);
std::uint64_t file_size(int fd);

class Mapping {
 public:
  enum class Access : std::uint8_t { read, read_write };

  Mapping() = default;
  Mapping(int fd, std::uint64_t offset, std::size_t bytes, Access access);
  /// A second mapping of the same file, from the same offset.
  Mapping(const Mapping& other, std::size_t bytes);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace allfold
