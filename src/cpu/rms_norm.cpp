// The all-reduce with RMSNorm on one host. A short input is summed in blocks, and every rank
// normalizes all of it (row_blocks.hpp).
//
// A long one takes two pipelined hops as in two_shot.cpp, with whole rows in each slice. The owner
// of a row sums and normalizes it while it is in that core's cache, and the others copy the
// results.
#include <array>

#include "cpu/rounds.hpp"
#include "cpu/row_blocks.hpp"
#include "util/math.hpp"

namespace allfold::cpu {
namespace {

class OwnRows {
 public:
  OwnRows(CpuEngine& engine, const Call& call, plan::CpuPlan plan)
      : engine_(engine),
        call_(call),
        norm_(*call.norm),
        plan_(plan),
        row_bytes_(norm_.row_bytes()),
        results_{{{norm_.residual, norm_.has_residual ? row_bytes_ : 0, &Offer::residual},
                  {call.output, norm_.output_row_bytes(), &Offer::output},
                  {reinterpret_cast<std::byte*>(norm_.row_scales),
                   norm_.quantization == Quantization::row_scales ? sizeof(float) : 0, nullptr}}},
        result_bytes_(results_[0].row_bytes + results_[1].row_bytes + results_[2].row_bytes),
        rounds_(engine, call, norm_.rows * result_bytes_),
        unread_copier_(call.kind, norm_.rows * result_bytes_, engine.size, false),
        piece_bytes_(std::min(row_bytes_, plan::cpu_mailbox_bytes(engine.size))),
        step_rows_(rows_within(plan.step, result_bytes_)) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }
  /// Whether any rank has rows left.
  [[nodiscard]] bool has_rows() const { return row_ < divide_up(norm_.rows, engine_.size); }
  [[nodiscard]] bool any_result_exported() const { return any_result_exported_; }

  void make_offer() {
    if (plan_.choice.protocol == Protocol::direct) {
      mine_.input = engine_.zero_copy.export_buffer(call_.input, norm_.rows * row_bytes_);
      for (const RowResult& result : results_) {
        if (result.handle == nullptr) continue;
        mine_.*result.handle =
            engine_.zero_copy.export_buffer(result.data, norm_.rows * result.row_bytes);
      }
    }
    rounds_.offer(mine_);
    rounds_.report(plan_.choice, mine_.input != 0 || exports_result(mine_));
  }

  void read_first_round() {
    rounds_.agree();
    rounds_.collect_offers();
    bool all_exported = true;
    for (const Offer& offer : engine_.offers) {
      any_input_exported_ |= offer.input != 0;
      any_result_exported_ |= exports_result(offer);
      all_exported &=
          offer.input != 0 && offer.output != 0 && (offer.residual != 0 || !norm_.has_residual);
    }
    if (all_exported) {
      piece_bytes_ = row_bytes_;
      step_rows_ = rows_within(plan::cpu_direct_step / engine_.size, sizeof(float));
    }
  }

  /// Stages each owner's next piece, or the first piece of its step `steps_ahead` from this one.
  void stage_inputs(std::size_t steps_ahead = 0) const {
    if (mine_.input != 0) return;
    for (int distance = 1; distance < engine_.size; ++distance) {
      const int owner = (engine_.rank + distance) % engine_.size;
      const auto [offset, bytes] = piece_of(rows_of(owner, row_ + steps_ahead * step_rows_));
      if (bytes == 0) continue;
      rounds_.copier().stage(engine_.scratch.mailbox(engine_.rank, owner, engine_.mailbox_phase),
                             call_.input + offset, bytes);
    }
  }

  /// A row that is longer than a mailbox comes in pieces, and is a step by itself.
  [[nodiscard]] bool is_last_piece() const { return piece_at_ + piece_bytes_ >= row_bytes_; }

  void sum_piece() {
    const ByteRange piece = piece_of(rows_of(engine_.rank, row_));
    static_cast<void>(sum(piece, {0, piece.bytes}));
    piece_at_ += piece_bytes_;
  }

  /// Sums the step's last piece, and normalizes its rows.
  void normalize_own_rows() {
    const Extent rows = rows_of(engine_.rank, row_);
    const ByteRange piece = piece_of(rows);
    const std::size_t at_once = std::max<std::size_t>(most_summed_at_once / row_bytes_, 1);
    for (std::size_t done = 0; done < rows.count; done += at_once) {
      const Extent group{rows.offset + done, std::min(at_once, rows.count - done)};
      const std::byte* sums = sum(piece, {done * row_bytes_, group.count * row_bytes_ - piece_at_});
      numeric::normalize_rows(norm_, group.offset, group.count, sums,
                              call_.output + group.offset * norm_.output_row_bytes(),
                              engine_.instruction_set);
      stage_results(group, done);
    }
    piece_at_ = 0;
  }

  /// Ends the step.
  void gather_results() {
    const ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, any_result_exported_);
    for (int distance = 1; distance < engine_.size; ++distance) {
      const int owner = (engine_.rank + distance) % engine_.size;
      const Extent rows = rows_of(owner, row_);
      each_result(
          owner, [&](const RowResult& result, BufferHandle handle, const std::byte* staged) {
            const std::size_t offset = rows.offset * result.row_bytes;
            const std::size_t bytes = rows.count * result.row_bytes;
            if (bytes == 0) return;
            const std::byte* from =
                handle != 0 ? engine_.zero_copy.import_bytes(owner, handle, offset, bytes) : staged;
            const Copier& copier = result.data == call_.input ? rounds_.copier() : unread_copier_;
            copier.deliver(result.data + offset, from, bytes);
          });
    }
    row_ += step_rows_;
  }

 private:
  using Offer = RoundHeader::Offer;

  /// One of the buffers that the call writes. If the call has none such, `row_bytes` is 0.
  struct RowResult {
    std::byte* data;
    std::size_t row_bytes;
    /// Null if it is always staged.
    BufferHandle Offer::*handle;
  };

  /// The sums then stay in the core's first cache, unless one row is longer.
  static constexpr std::size_t most_summed_at_once = 8 << 10;

  static bool exports_result(const Offer& offer) {
    return offer.output != 0 || offer.residual != 0;
  }

  /// How many rows have at most `input_bytes`, and fit in a slot with `staged_bytes` for each.
  [[nodiscard]] std::size_t rows_within(std::size_t input_bytes, std::size_t staged_bytes) const {
    return std::max<std::size_t>(
        std::min(input_bytes / row_bytes_, plan::cpu_slot_bytes(engine_.size) / staged_bytes), 1);
  }

  /// The step that begins `row` rows into those of `owner`.
  [[nodiscard]] Extent rows_of(int owner, std::size_t row) const {
    const std::size_t end = norm_.rows * (owner + 1) / engine_.size;
    const std::size_t first = std::min(norm_.rows * owner / engine_.size + row, end);
    return {first, std::min(step_rows_, end - first)};
  }

  /// The current piece of those rows of the input.
  [[nodiscard]] ByteRange piece_of(Extent rows) const {
    return step_of({rows.offset * row_bytes_, rows.count * row_bytes_}, piece_at_,
                   step_rows_ * piece_bytes_);
  }

  /// Sums a part of one of this rank's pieces, and returns where the sums of its rows begin.
  [[nodiscard]] const std::byte* sum(ByteRange piece, ByteRange part) const {
    const std::size_t offset = piece.offset + part.offset;
    if (engine_.size == 1 || part.bytes == 0) return call_.input + offset;
    const ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, any_input_exported_);
    for (int peer = 0; peer < engine_.size; ++peer) {
      const BufferHandle handle = engine_.offers[peer].input;
      engine_.operands[peer] =
          peer == engine_.rank ? call_.input + offset
          : handle != 0
              ? engine_.zero_copy.import_bytes(peer, handle, offset, part.bytes)
              : engine_.scratch.mailbox(peer, engine_.rank, engine_.mailbox_phase) + part.offset;
    }
    rounds_.reduce(engine_.sums->bytes.data() + piece_at_, nullptr, part.bytes);
    return engine_.sums->bytes.data();
  }

  /// Calls `visit(result, handle, staged)`. If the handle is 0, the step's rows of that result lie
  /// at `staged`, in the owner's slot.
  template <class Visit>
  void each_result(int owner, const Visit& visit) const {
    std::byte* staged = engine_.scratch.slot(owner, engine_.slot_phase);
    for (const RowResult& result : results_) {
      const BufferHandle handle =
          result.handle != nullptr ? engine_.offers[owner].*result.handle : 0;
      visit(result, handle, staged);
      if (handle == 0) staged += step_rows_ * result.row_bytes;
    }
  }

  /// `rows` begin `done` rows into the step.
  void stage_results(Extent rows, std::size_t done) const {
    if (engine_.size == 1) return;
    each_result(engine_.rank, [&](const RowResult& result, BufferHandle handle, std::byte* staged) {
      if (handle != 0 || result.row_bytes == 0) return;
      std::memcpy(staged + done * result.row_bytes, result.data + rows.offset * result.row_bytes,
                  rows.count * result.row_bytes);
    });
  }

  CpuEngine& engine_;
  const Call& call_;
  const FusedNorm& norm_;
  plan::CpuPlan plan_;
  std::size_t row_bytes_;
  std::array<RowResult, 3> results_;
  /// For each row.
  std::size_t result_bytes_;
  Rounds rounds_;
  /// For results that do not replace the input, and so are in no cache even in place.
  Copier unread_copier_;
  std::size_t piece_bytes_;
  std::size_t step_rows_;
  /// The step begins this many rows into each owner's, and the piece this many bytes into the step.
  std::size_t row_ = 0;
  std::size_t piece_at_ = 0;
  Offer mine_{};
  bool any_input_exported_ = false;
  bool any_result_exported_ = false;
};

CallCoroutine normalize_own_rows(CpuEngine& engine, const Call& call, plan::CpuPlan plan) {
  OwnRows own(engine, call, plan);
  Rounds& rounds = own.rounds();
  own.make_offer();
  own.stage_inputs();
  co_await rounds.post_first(own.has_rows());
  own.read_first_round();
  while (own.has_rows()) {
    const bool ends_step = own.is_last_piece();
    ends_step ? own.normalize_own_rows() : own.sum_piece();
    ++engine.mailbox_phase;
    own.stage_inputs(ends_step ? 1 : 0);
    co_await rounds.post();
    rounds.passed();
    if (!ends_step) continue;
    own.gather_results();
    ++engine.slot_phase;
  }
  if (own.any_result_exported()) {
    co_await rounds.post();
    rounds.passed();
  }
}

CallCoroutine normalize_all_rows(CpuEngine& engine, const Call& call) {
  RowBlocks blocks(call, engine.sums->bytes, engine.instruction_set);
  for (bool more = true; more; more = blocks.normalize()) {
    engine.team.throw_if_failed();
    const CallCoroutine sum = engine.start_algorithm(blocks.sum(), Receiving::no);
    while (!sum.finished()) {
      co_await sum.condition();
      sum.resume();
    }
  }
}

}  // namespace

CallCoroutine sum_and_normalize(CpuEngine& engine, const Call& call) {
  const auto plan =
      call.parts ? std::nullopt : plan::plan_cpu_own_rows(*call.norm, engine.topology);
  return plan ? normalize_own_rows(engine, call, *plan) : normalize_all_rows(engine, call);
}

}  // namespace allfold::cpu
