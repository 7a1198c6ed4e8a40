// One step of a staged broadcast. The root posts the round after its first chunk, and counts the
// others as it stages them, so the receivers copy while it does.
#pragma once

#include <algorithm>

#include "cpu/engine.hpp"

namespace allfold::cpu {

class BroadcastStream {
 public:
  BroadcastStream(CpuEngine& engine, const Call& call, const Copier& copier, std::size_t chunk)
      : engine_(engine), call_(call), copier_(copier), chunk_(chunk) {}

  /// Begins the `bytes` at `at` of the buffers, which travel in `round`.
  void begin(std::size_t at, std::size_t bytes, std::uint64_t round) {
    slot_ = engine_.scratch.slot(call_.root, engine_.slot_phase);
    staged_ = &engine_.scratch.staged_bytes(call_.root, round);
    at_ = at;
    bytes_ = bytes;
    done_ = 0;
  }
  [[nodiscard]] bool finished() const { return done_ == bytes_; }

  /// For the root, which also fills its own output.
  void write_chunk() {
    const std::size_t bytes = std::min(chunk_, bytes_ - done_);
    if (bytes == 0) return;
    std::byte* const own = call_.in_place ? nullptr : call_.output + at_ + done_;
    const std::byte* const from = call_.input + at_ + done_;
    if (claims_lines()) {
      stage_and_deliver(slot_ + done_, own, from, bytes, bytes_ - done_);
    } else if (returns_lines()) {
      copier_.stage(slot_ + done_, from, bytes);
    } else {
      engine_.one_way.stage(slot_ + done_, from, bytes);
    }
    done_ += bytes;
    if (bytes_ > chunk_) staged_->store(done_, std::memory_order_release);
  }
  /// Once the round is posted.
  void write_rest() {
    for (engine_.wake_all(); !finished(); engine_.wake_all()) write_chunk();
    if (!claims_lines() && !call_.in_place && bytes_ > 0)
      copier_.deliver(call_.output + at_, call_.input + at_, bytes_);
  }

  // For a receiver, once the round is over.

  [[nodiscard]] Condition next_chunk_staged() const {
    return {staged_, done_ + 1, call_.root, done_ == 0 ? 0 : 1};
  }
  void read_staged() {
    const std::size_t staged = done_ == 0 ? chunk_ : staged_->load(std::memory_order_acquire);
    const std::size_t bytes = std::clamp(staged, done_, bytes_) - done_;
    std::byte* const to = call_.output + at_ + done_;
    if (returns_lines()) {
      deliver_and_dirty(to, slot_ + done_, bytes);
    } else {
      copier_.fetch(to, slot_ + done_, bytes);
    }
    done_ += bytes;
  }

 private:
  [[nodiscard]] bool claims_lines() const {
    return is_intel_with_avx512() && !copier_.cold() && bytes_ > chunk_;
  }
  [[nodiscard]] bool returns_lines() const {
    return engine_.topology.vendor == plan::CpuVendor::amd && engine_.size == 2 && !copier_.cold();
  }

  CpuEngine& engine_;
  const Call& call_;
  const Copier& copier_;
  std::size_t chunk_;
  std::byte* slot_ = nullptr;
  Counter* staged_ = nullptr;
  std::size_t at_ = 0;
  std::size_t bytes_ = 0;
  std::size_t done_ = 0;
};

}  // namespace allfold::cpu
