#include "bench/rotation.hpp"

#include <algorithm>

#include "util/math.hpp"

namespace allfold::bench {
namespace {

// How far apart in a pattern two pieces of a buffer start, and two writes of a slot.
constexpr std::size_t phase_per_tag = 131;
constexpr std::size_t phase_per_write = 521;

std::size_t slot_bytes(const Work& work) {
  return round_up(std::max<std::size_t>(work.piece_bytes() * work.width(), 1), 256);
}

}  // namespace

PatternTable::PatternTable(DeviceRuntime& runtime, const Patterns& patterns, DataType type)
    : memory_(runtime.allocate(patterns.size())), row_bytes_(period * size_of(type)) {
  runtime.upload(memory_.get(), patterns.data(), patterns.size());
}

std::size_t slots_for(const Work& work, const BenchSettings& settings) {
  if (settings.calls > 0) return settings.calls;
  const auto fitting = [&](std::size_t bytes, std::size_t most) {
    return std::clamp<std::size_t>(bytes / slot_bytes(work), 1, most);
  };
  // Long enough to hide the launch and the wait; short enough not to fill CUDA's launch queue.
  if (settings.cuda) return fitting(256 << 20, settings.graph ? 256 : most_queued_calls);
  // Calls with a root overlap when they run back to back, which would hide their latency.
  if (has_root(work.collective)) return 1;
  // Few enough that the inputs are still in the core's cache, as if each had just been written.
  return fitting(64 << 10, 64);
}

std::size_t area_bytes_for(const Work& work, const BenchSettings& settings) {
  return round_up(slots_for(work, settings) * slot_bytes(work), 4096);
}

Rotation::Rotation(const RankContext& context, BufferArena& arena, const Work& work,
                   const PatternTable& patterns, bool fixed)
    : runtime_(context.runtime),
      arena_(arena),
      work_(work),
      layout_(work, context.control.rank()),
      patterns_(patterns),
      fixed_(fixed),
      computes_(context.settings.kernel_between),
      slots_(fixed ? 1 : slots_for(work, context.settings)),
      stride_(slot_bytes(work)),
      phases_(fixed ? 1 : context.settings.buffer_sets) {
  for (std::size_t set = 0; set < sets(); ++set) {
    // What an earlier call left in the output must not pass for a result.
    for (Tiling poison : outputs(slots_)) {
      poison.phase += period / 2;
      runtime_.fill(poison);
    }
    advance();
  }
}

std::byte* Rotation::send(std::size_t set) const {
  const std::size_t area = 2 * set + (work_.in_place ? 1 : 0);
  return arena_.memory.get() + area * arena_.area_bytes + layout_.input_start * work_.piece_bytes();
}

std::byte* Rotation::recv(std::size_t set) const {
  return arena_.memory.get() + (2 * set + 1) * arena_.area_bytes +
         layout_.output_start * work_.piece_bytes();
}

void Rotation::run(TimedLibrary& library, std::size_t set, std::size_t calls) const {
  const std::byte* input = send(set);
  std::byte* output = recv(set);
  for (std::size_t slot = 0; slot < calls; ++slot) {
    if (computes_) runtime_.compute();
    library.call(input + slot * stride_, output + slot * stride_);
  }
}

std::vector<Tiling> Rotation::tile(std::byte* first, const std::vector<PieceLabel>& pieces,
                                   std::size_t calls) const {
  std::vector<Tiling> tilings;
  tilings.reserve(pieces.size());
  for (const PieceLabel& piece : pieces) {
    tilings.push_back({.data = first + tilings.size() * work_.piece_bytes(),
                       .rows = calls,
                       .row_stride = stride_,
                       .count = work_.count,
                       .element_size = size_of(work_.type),
                       .pattern = patterns_.of(piece.source),
                       .phase = phases_[current_] + piece.tag * phase_per_tag});
  }
  return tilings;
}

std::vector<Tiling> Rotation::outputs(std::size_t calls) const {
  return tile(recv(current_), layout_.output, calls);
}

void Rotation::advance() {
  if (!fixed_) phases_[current_] = ++arena_.writes * phase_per_write % period;
  for (const Tiling& input : tile(send(current_), layout_.input, slots_)) runtime_.fill(input);
  current_ = (current_ + 1) % sets();
}

void CheckCounts::check(DeviceRuntime& runtime, const std::vector<Tiling>& tilings) {
  for (const Tiling& tiling : tilings) {
    checked += tiling.rows * tiling.count;
    unequal += runtime.compare(tiling);
  }
}

RoundingCheck::RoundingCheck(const RankContext& context, DataType type)
    : context_(context),
      patterns_(context.runtime, plain_patterns(type, context.control.size()), type),
      earliest_(context.runtime.allocate(period * size_of(type))) {}

JsonObject RoundingCheck::take(TimedLibrary& library, BufferArena& arena, const Work& work) {
  DeviceRuntime& runtime = context_.runtime;
  ControlComm& control = context_.control;
  const Rotation buffers{context_, arena, work, patterns_, /*fixed=*/true};
  runtime.finish();
  control.barrier();
  buffers.run(library, 0, 1);
  runtime.finish();
  library.settle();

  CheckCounts inexact;
  CheckCounts changed;
  for (Tiling output : buffers.outputs(1)) {
    inexact.check(runtime, {output});
    if (const std::size_t seen = std::min(output.count, period); seen > known_) {
      const std::size_t offset = known_ * output.element_size;
      runtime.copy(earliest_.get() + offset, output.data + offset,
                   (seen - known_) * output.element_size);
      known_ = seen;
    }
    output.pattern = earliest_.get();
    output.phase = 0;
    changed.check(runtime, {output});
  }
  return JsonObject{}
      .add("elements", control.sum(inexact.checked))
      .add("inexact", control.sum(inexact.unequal))
      .add("size_dependent", control.sum(changed.unequal));
}

}  // namespace allfold::bench
