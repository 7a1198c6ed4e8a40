// What a back end that works on host memory needs of the device that holds the caller's buffers.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/call.hpp"

namespace allfold {

class Stager {
 public:
  /// Says whether the stream has come as far as it had been given work.
  using Fence = std::function<bool()>;

  Stager() = default;
  Stager(const Stager&) = delete;
  Stager& operator=(const Stager&) = delete;
  virtual ~Stager() = default;

  /// As `Backend::check_buffer`.
  virtual void check_buffer(const char* argument, const void* data, std::size_t bytes) = 0;
  /// Throws UsageError if the stream is being captured, since the host takes no part in a replay.
  virtual void check_stream(Stream stream) const = 0;
  /// Host memory that copies can use without waiting.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) const = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) const = 0;
  /// Keeps what a failed call would have written from passing for a result, where its caller
  /// might use it without having seen the failure.
  virtual void discard_output(const Call& /*call*/, int /*rank*/, int /*ranks*/) const noexcept {}

  /// Null if there is nothing to wait for.
  [[nodiscard]] virtual Fence fence(Stream stream) const = 0;
};

}  // namespace allfold
