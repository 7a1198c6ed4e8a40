#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace allfold {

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

}  // namespace allfold
