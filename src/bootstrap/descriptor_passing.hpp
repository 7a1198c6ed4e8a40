// Descriptors that travel over Unix sockets.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>

#include "util/posix.hpp"

namespace allfold::bootstrap {

/// What has come with a socket's bytes.
class ReceivedFile {
 public:
  /// Returns what `recvmsg` does. The caller needs a `StandardDescriptorGuard`.
  ssize_t receive(int socket, std::span<std::byte> bytes, int flags = 0);
  /// The file that came last, or none. Throws if this process had no descriptor for it.
  Descriptor take();

 private:
  Descriptor file_;
  bool was_missed_ = false;
};

/// Returns what `sendmsg` does. `file` may be -1.
ssize_t send_with_file(int socket, std::span<std::byte> bytes, int file);

/// A pair of sockets of which many processes hold both ends. Each can take a copy of the first
/// file in it, so that one message serves them all. Any thread may call it.
class FileQueue {
 public:
  FileQueue();
  /// With the ends of another process's queue.
  FileQueue(const Descriptor& back, const Descriptor& front);

  [[nodiscard]] int back() const { return back_.get(); }
  [[nodiscard]] int front() const { return front_.get(); }

  void push(int file) const;
  /// None if it is empty.
  [[nodiscard]] Descriptor peek() const;
  void pop() const;

 private:
  Socket back_;
  Socket front_;
};

}  // namespace allfold::bootstrap
