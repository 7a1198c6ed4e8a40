#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace allfold::cpu {

/// Recycles the frames of one rank's coroutines: malloc would be a sixth of a small call.
class FramePool {
 public:
  FramePool() = default;
  FramePool(const FramePool&) = delete;
  FramePool& operator=(const FramePool&) = delete;
  ~FramePool() {
    while (free_ != nullptr) operator delete(std::exchange(free_, free_->next));
  }

  void* take(std::size_t bytes) {
    if (free_ == nullptr || free_->bytes < bytes) {
      if (free_ != nullptr) operator delete(std::exchange(free_, free_->next));
      return new (operator new(sizeof(Block) + bytes)) Block{this, nullptr, bytes} + 1;
    }
    return std::exchange(free_, free_->next) + 1;
  }

  static void give_back(void* frame) {
    Block* block = static_cast<Block*>(frame) - 1;
    block->next = std::exchange(block->pool->free_, block);
  }

 private:
  /// The frame follows it.
  struct alignas(std::max_align_t) Block {
    FramePool* pool;
    Block* next;
    std::size_t bytes;
  };

  Block* free_ = nullptr;
};

}  // namespace allfold::cpu
