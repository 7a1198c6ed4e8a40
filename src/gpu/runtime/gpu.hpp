// One GPU, as this process uses it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "gpu/runtime/driver.hpp"

namespace allfold::gpu {

/// Made on first use, and kept until the process ends.
class GpuDevice {
 public:
  /// Throws InvalidArgumentError if there is no such GPU.
  static const GpuDevice& get(int index);

  explicit GpuDevice(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  /// The same in every process, whichever GPUs each can see.
  [[nodiscard]] const std::array<char, 16>& uuid() const { return uuid_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

  // These two need the GPU to be current. They wait for their work, and for no other stream.
  void fill(std::byte* memory, std::size_t bytes, std::uint32_t word) const;
  /// `action` says what the copy is for, in case it fails.
  void copy(void* to, const void* from, std::size_t bytes, const char* action) const;
  [[nodiscard]] cudaStream_t stream() const { return stream_; }

 private:
  int index_;
  CUcontext context_ = nullptr;
  std::array<char, 16> uuid_{};
  int multiprocessors_;
  cudaStream_t stream_ = nullptr;
};

CUdevice device_at(int index);
std::array<char, 16> uuid_of(int index);
/// 0 if the driver does not know the attribute. It makes no context.
int device_attribute(int index, CUdevice_attribute attribute);
bool under_mps(int index);
void require_device(int index);

/// Makes a GPU current for a while. Unlike `cudaSetDevice`, going back makes no context on a
/// device that the caller never used.
class OnGpu {
 public:
  explicit OnGpu(const GpuDevice& gpu);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  CUcontext previous_ = nullptr;
  bool changed_;
};

}  // namespace allfold::gpu
