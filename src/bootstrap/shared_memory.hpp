#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "util/posix.hpp"

namespace allfold::bootstrap {

/// A memory file mapped once in this process, however many of its ranks use it.
class SharedMemory {
 public:
  /// Whether its descriptor stays open. `fd` and the locks need that.
  enum class File : bool { closed, kept };

  /// Maps `file`, or closes it and returns the mapping that this process already has.
  static std::shared_ptr<SharedMemory> attach(Descriptor file, std::size_t bytes,
                                              File use = File::closed);

  /// Shows `look` the memory file at `path`, if that can be opened. Closing any descriptor of a
  /// file drops the process's locks on it, so one that is attached is not reopened.
  static void peek(const std::string& path, const std::function<void(const SharedMemory&)>& look);

  SharedMemory(Descriptor file, std::size_t bytes, Mapping::Access access);
  /// Another mapping of the file that `whole` has kept. It must not outlive that.
  SharedMemory(const SharedMemory& whole, std::uint64_t offset, std::size_t bytes,
               Mapping::Access access)
      : whole_(&whole), mapping_(whole.fd(), offset, bytes, access) {}

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }
  [[nodiscard]] std::size_t size() const { return mapping_.size(); }
  [[nodiscard]] int fd() const { return whole_ != nullptr ? whole_->fd() : file_.get(); }

  /// Takes a POSIX record lock on the file's byte number `rank`, which the kernel drops when the
  /// process ends, or closes any descriptor of the file.
  void lock(int rank) const;
  /// The pid that holds that lock (0 if it has none in this namespace), or nothing if no process
  /// does. A process does not see its own locks. The kernel goes through all locks to answer.
  [[nodiscard]] std::optional<int> lock_holder(int rank) const;

 private:
  const SharedMemory* whole_ = nullptr;
  Descriptor file_;
  Mapping mapping_;
};

}  // namespace allfold::bootstrap
