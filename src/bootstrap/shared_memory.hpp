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
  /// Maps `file`, or closes it and returns the mapping that this process already has.
  static std::shared_ptr<SharedMemory> attach(Descriptor file, std::size_t bytes);

  /// Shows `look` the memory file at `path`, if that can be opened. Closing any descriptor of a
  /// file drops the process's locks on it, so one that is attached is not reopened.
  static void peek(const std::string& path, const std::function<void(const SharedMemory&)>& look);

  SharedMemory(Descriptor file, std::size_t bytes, Mapping::Access access);

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }
  [[nodiscard]] std::size_t size() const { return mapping_.size(); }
  [[nodiscard]] int fd() const { return file_.get(); }

  /// Takes a POSIX record lock on the file's byte number `rank`, which the kernel drops when the
  /// process ends, or closes any descriptor of the file.
  void lock(int rank) const;
  /// The pid that holds that lock (0 if it has none in this namespace), or nothing if no process
  /// does. A process does not see its own locks. The kernel goes through all locks to answer.
  [[nodiscard]] std::optional<int> lock_holder(int rank) const;

 private:
  Descriptor file_;
  Mapping mapping_;
};

}  // namespace allfold::bootstrap
