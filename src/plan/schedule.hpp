// What one rank does for one chunk of a call across hosts, as plain data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace allfold::plan {

enum class BufferKind : std::uint8_t { input, output, scratch };

/// Where some elements start. In the caller's buffers, offsets count from the chunk's start.
struct BufferRef {
  [[nodiscard]] BufferRef after(std::size_t elements) const {
    return {buffer, offset + elements * width, width, partial};
  }

  BufferKind buffer = BufferKind::scratch;
  /// In bytes, like `width`.
  std::size_t offset = 0;
  std::size_t width = 0;
  /// It holds the accumulators of a subtree, and neither inputs nor results.
  bool partial = false;
};

/// Two ranks' transfers match in the order in which each lists them.
struct PeerTransfer {
  [[nodiscard]] std::size_t bytes() const { return count * place.width; }

  int peer = 0;
  bool sends = false;
  BufferRef place;
  std::size_t count = 0;
  /// In an uneven all-to-all, the whole piece's count, on which only these two ranks can agree.
  std::size_t piece_count = 0;
};

struct LocalCopy {
  BufferRef from;
  BufferRef to;
  std::size_t count = 0;
};

/// The reduction tree (docs/numerics.md) over `operands`. It makes results unless `to` is partial.
struct Fold {
  std::vector<BufferRef> operands;
  BufferRef to;
  std::size_t count = 0;
};

/// The transfers progress together. The folds follow them, and the copies the folds.
struct ScheduleStep {
  std::vector<PeerTransfer> transfers;
  std::vector<Fold> folds;
  std::vector<LocalCopy> copies;
};

struct Schedule {
  std::vector<ScheduleStep> steps;
  std::size_t scratch_bytes = 0;
};

}  // namespace allfold::plan
