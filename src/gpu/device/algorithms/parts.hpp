// A reduction over parts. A rank folds each of its subtrees into the memory that its peers read,
// and whoever needs some elements then folds all ranks' subtrees.
//
// In a two-shot, a channel's round covers a chunk for each rank, end to end. A hop carries one
// round's subtrees, and behind them the results of the round before.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/parts_program.hpp"
#include "gpu/device/algorithms/run.hpp"

namespace allfold::algorithms {

/// Describes the folds of one channel. Its ranges count elements.
class PartsFolds {
 public:
  ALLFOLD_HOST_DEVICE PartsFolds(const GpuTask& task, const PartsProgram& program, int channel)
      : task_(task), program_(program), channel_(channel) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_two_shot() const {
    return task_.choice.algorithm == Algorithm::two_shot;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_output() const {
    return task_.route.output.only != RouteSide::nobody;
  }
  /// Where a two-shot's results are in a slot.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t results_at() const {
    return row() * program_.most_bytes;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* output(std::size_t element) const {
    return task_.output + element * program_.widths.result;
  }

  /// The elements of a part that a round covers. Only a reduce-scatter has several pieces.
  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange window(int piece, int round) const {
    return whole(piece).clip(
        {(static_cast<std::size_t>(round) * task_.channels + channel_) * row(), row()});
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange slice(int owner, int round) const {
    return window(0, round).clip({owner * std::size_t{task_.chunk}, task_.chunk});
  }

  /// Stages this rank's subtree number `index` in `place`.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold stage(int index, int piece, int round,
                                                             std::byte* place) const {
    const protocol::TreeSource own = program_.sources()[index];
    protocol::TreeFold fold = of_own(own, window(piece, round));
    fold.to = place + own.offset * row();
    fold.makes_partials = true;
    fold.copies = program_.is_folded || !own.partial;
    return fold;
  }

  /// For a rank that has no peers.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold reduce_alone(int round) const {
    const ByteRange elements = window(0, round);
    protocol::TreeFold fold = of_own(program_.sources()[0], elements);
    fold.to = output(elements.offset - whole(0).offset);
    return fold;
  }

  /// Rank 0 has staged at `start`, and each other rank `stride` bytes further on. `results` is null
  /// except in a two-shot.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold reduce(int round, const std::byte* start,
                                                              std::size_t stride,
                                                              std::byte* results) const {
    const int rank = task_.at.rank;
    const int piece = scatters(task_.kind()) ? rank : 0;
    const ByteRange elements = is_two_shot() ? slice(rank, round) : window(piece, round);
    protocol::TreeFold fold = over(elements, start, program_.sources()[0].partial);
    fold.stride = stride;
    fold.sources = program_.subtrees;
    fold.first = is_two_shot() ? rank * task_.chunk : 0;
    if (program_.is_regular) {
      fold.start += fold.first * fold.widths.of_source(fold.partial);
    } else {
      fold.listed = program_.sources();
      fold.row = row();
    }
    fold.makes_partials = !has_output();
    fold.to = has_output() ? output(elements.offset - whole(piece).offset) : results;
    if (is_among_all(task_.kind())) fold.also_to = results;
    return fold;
  }

  /// The root of a `reduce` makes results of the partials that `owner` has staged.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold narrow(int owner, int round,
                                                              const std::byte* partials) const {
    const ByteRange elements = slice(owner, round);
    protocol::TreeFold fold = over(elements, partials, true);
    fold.to = output(elements.offset);
    return fold;
  }

 private:
  /// How many elements of each subtree a round stages in one place.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t row() const {
    return task_.chunk * (is_two_shot() ? task_.at.ranks() : 1);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange whole(int piece) const {
    if (task_.route.uneven == nullptr) return {piece * program_.count, program_.count};
    ByteRange range = task_.route.sent_to(piece);
    for (std::size_t width = program_.widths.result; width > 1; width /= 2)
      range = {range.offset / 2, range.bytes / 2};
    return range;
  }

  /// Makes results of one source.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold over(ByteRange elements,
                                                            const std::byte* start,
                                                            bool partial) const {
    const Signature& call = task_.at.signature;
    const FoldRule rule{call.type(), program_.result_type, call.op(), program_.leaves,
                        call.op() == Op::premul_sum ? read_scalar(call.type(), task_.scalar) : 0};
    return {.rule = rule,
            .widths = program_.widths,
            .start = start,
            .count = static_cast<std::uint32_t>(elements.bytes),
            .partial = partial,
            .copies = rule.copies()};
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::TreeFold of_own(protocol::TreeSource own,
                                                              ByteRange elements) const {
    protocol::TreeFold fold = over(elements, task_.input, program_.is_folded && own.partial);
    if (elements.bytes == 0) return fold;
    fold.start +=
        own.buffer * program_.stride + elements.offset * fold.widths.of_source(fold.partial);
    fold.stride = program_.stride;
    fold.sources = program_.is_folded ? 1 : own.parts;
    return fold;
  }

  const GpuTask& task_;
  const PartsProgram& program_;
  int channel_;
};

/// One channel's share. Every thread makes the same calls.
template <protocol::ThreadBlock T>
class PartsChannel {
 public:
  ALLFOLD_HOST_DEVICE PartsChannel(T& block, const GpuTask& task, const PartsProgram& program,
                                   int index)
      : block_(block),
        task_(task),
        program_(program),
        channel_(block, task.at, index, uses_packets() ? task.chunk * program.most_bytes : 0,
                 false) {}

  /// False if the communicator has failed.
  ALLFOLD_HOST_DEVICE bool run() {
    if (!channel_.open(
            [&](int) { return protocol::Header{task_.at.signature, 0, 0, 0, nullptr, nullptr}; }))
      return false;
    for (int step = task_.first_step;; ++step) {
      if (step > 0 && !channel_.receive([&](int) { return task_.at.signature; }, false))
        return false;
      if (!(ranks() == 1 ? reduce_alone() : run_step(step))) break;
      channel_.send(/*publish=*/!uses_packets());
      if (task_.pause) break;
    }
    channel_.close();
    return true;
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE int rank() const { return task_.at.rank; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int ranks() const { return task_.at.ranks(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool uses_packets() const {
    return task_.choice.protocol == Protocol::ll;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE PartsFolds folds() const {
    return {task_, program_, channel_.index()};
  }

  /// These two return whether another hop follows.
  ALLFOLD_HOST_DEVICE bool reduce_alone() {
    ALLFOLD_KEEP_LOOP
    for (int round = 0; task_.has_round(round, task_.span); ++round)
      block_.fold_tree([folds = folds(), round] { return folds.reduce_alone(round); });
    return false;
  }

  ALLFOLD_HOST_DEVICE bool run_step(int step) {
    if (folds().is_two_shot()) {
      if (step >= 2 && folds().has_output()) collect(step - 2);
      if (step >= 1 && !task_.has_round(step - 1, task_.span)) return false;
    }
    if (step >= 1 && (folds().is_two_shot() || folds().has_output())) reduce(step - 1);
    if (!task_.has_round(step, task_.span)) return folds().is_two_shot();
    stage(step);
    return true;
  }

  ALLFOLD_HOST_DEVICE void stage(int round) {
    ALLFOLD_KEEP_LOOP
    for (int piece = scatters(task_.kind()) ? ranks() - 1 : 0; piece >= 0; --piece) {
      ALLFOLD_KEEP_LOOP
      for (int index = program_.own_first; index < program_.own_end; ++index) {
        std::byte* const place =
            uses_packets() ? channel_.outbox() : channel_.staging(rank(), piece);
        block_.fold_tree([=, folds = folds()] { return folds.stage(index, piece, round, place); });
      }
    }
    if (uses_packets()) channel_.offer_whole(channel_.outbox(), task_.chunk * program_.most_bytes);
  }

  ALLFOLD_HOST_DEVICE void reduce(int round) {
    const auto from = [&](int peer) {
      return scatters(task_.kind()) ? channel_.staged(peer, rank()) : channel_.whole_from(peer);
    };
    const std::byte* const start = from(0);
    const std::size_t stride = from(1) - start;
    std::byte* const results =
        folds().is_two_shot() ? channel_.staging(rank(), 0) + folds().results_at() : nullptr;
    block_.fold_tree([=, folds = folds()] { return folds.reduce(round, start, stride, results); });
  }

  ALLFOLD_HOST_DEVICE void collect(int round) {
    const auto results_of = [&](int peer) {
      return channel_.staged(peer, 0) + folds().results_at();
    };
    if (is_among_all(task_.kind())) {
      const std::size_t width = program_.widths.result;
      return block_.copy(ranks() - 1, task_.chunk * width, [&](int i) {
        const int peer = task_.at.peer_at(i + 1);
        const ByteRange elements = folds().slice(peer, round);
        return protocol::ByteMove{folds().output(elements.offset), results_of(peer),
                                  elements.bytes * width};
      });
    }
    ALLFOLD_KEEP_LOOP
    for (int distance = 1; distance < ranks(); ++distance) {
      const int peer = task_.at.peer_at(distance);
      const std::byte* const partials = results_of(peer);
      block_.fold_tree([=, folds = folds()] { return folds.narrow(peer, round, partials); });
    }
  }

  T& block_;
  const GpuTask& task_;
  const PartsProgram& program_;
  protocol::GpuChannel<T> channel_;
};

/// As `run_task`. `program` is where the task's `PartsProgram` is.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void run_parts_task(T& block, const GpuTask& task, const std::byte* program,
                                        int index, int blocks) {
  if (task.first_step == 0) count_call(block, task.at, counter_of(task), index);
  bool finished = true;
  ALLFOLD_KEEP_LOOP
  for (int channel = index; channel < task.channels && finished; channel += blocks) {
    if (channel != index) block.sync();
    finished =
        PartsChannel<T>(block, task, *reinterpret_cast<const PartsProgram*>(program), channel)
            .run();
  }
  if (!finished || task.is_followed) [[unlikely]]
    run_epilogue(block, task, index, blocks, finished);
}

/// A block's share of the work of an accumulator, in elements.
ALLFOLD_HOST_DEVICE protocol::TreeFold fold_of(const StackPush& push, ByteRange share) {
  FoldRule rule = push.rule;
  const FoldWidths widths = rule.widths();
  rule.scalar = read_scalar(rule.type, {rule.scalar, push.scalar_address});
  const std::byte* const part = push.part + share.offset * widths.input;
  std::byte* const to = push.to + share.offset * widths.of_source(!push.copies);
  return {.rule = rule,
          .widths = widths,
          .start = push.merges == 0 ? part : to,
          .stride = push.stride,
          .pushed = push.merges == 0 ? nullptr : part,
          .to = to,
          .count = static_cast<std::uint32_t>(share.bytes),
          .sources = push.merges + 1,
          .makes_partials = true,
          .copies = push.copies};
}

}  // namespace allfold::algorithms
