#pragma once

#include <cstddef>
#include <memory>

#include "base/posix.hpp"

namespace allfold::control {

/// A memory file mapped once in this process, however many of its ranks use it.
class SharedMemory {
 public:
  /// Maps `file`, or closes it and returns the mapping that this process already has.
  static std::shared_ptr<SharedMemory> attach(Descriptor file, std::size_t bytes);

  SharedMemory(Descriptor file, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }
  [[nodiscard]] std::size_t size() const { return mapping_.size(); }
  [[nodiscard]] int fd() const { return file_.get(); }

 private:
  Descriptor file_;
  Mapping mapping_;
};

}  // namespace allfold::control
