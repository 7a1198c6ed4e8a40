// A CPU rank's buffers need no staging, so a copy is done at once.
#include <cstring>

#include "cpu/region_check.hpp"

namespace allfold::cpu {
namespace {

class CpuStager final : public Stager {
 public:
  explicit CpuStager(FindGpu find_gpu) : regions_(find_gpu) {}

  void check_buffer(const char* argument, const void* data, std::size_t /*bytes*/) override {
    regions_.require_on_host(argument, data);
  }
  void check_stream(Stream /*stream*/) const override {}
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    constexpr std::align_val_t line{64};
    return {static_cast<std::byte*>(operator new(bytes, line)),
            [](std::byte* memory) { operator delete(memory, line); }};
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) const override {
    if (to != from) std::memcpy(to, from, bytes);
  }
  [[nodiscard]] Fence fence(Stream /*stream*/) const override { return nullptr; }

 private:
  RegionCheck regions_;
};

}  // namespace

std::unique_ptr<Stager> make_stager(FindGpu find_gpu) {
  return std::make_unique<CpuStager>(find_gpu);
}

}  // namespace allfold::cpu
