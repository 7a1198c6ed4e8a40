// A process may run with descriptor 0, 1 or 2 closed. A new descriptor would take that number, and
// then the next line written to standard error would land in shared memory or on a socket.
#pragma once

namespace allfold {

/// While one exists, placeholders take whichever of 0, 1 and 2 were closed when it was made.
/// Reading or writing a placeholder fails with EBADF, and `exec` closes it. Every call that opens
/// a descriptor, if only for a moment, needs one of these around it.
class StandardDescriptorGuard {
 public:
  StandardDescriptorGuard();
  StandardDescriptorGuard(const StandardDescriptorGuard&) = delete;
  StandardDescriptorGuard& operator=(const StandardDescriptorGuard&) = delete;
  /// Leaves `errno` alone.
  ~StandardDescriptorGuard();

 private:
  struct Placeholders;
  friend void keep_standard_descriptors_taken();

  Placeholders& placeholders_;
};

/// The same until the process ends, for UCX and CUDA, which open descriptors at any time. It costs
/// one system call if none of the three is closed.
void keep_standard_descriptors_taken();

}  // namespace allfold
