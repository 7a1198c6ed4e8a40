// A block's share of a call across hosts, from counting it to its epilogue.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/chunk.hpp"
#include "gpu/device/algorithms/epilogue.hpp"

namespace allfold::algorithms {

/// Every thread makes the same calls.
template <protocol::ThreadBlock T>
class ScheduledShare {
 public:
  /// After `load_program`.
  ALLFOLD_HOST_DEVICE ScheduledShare(T& block, const GpuTask& task) : block_(block), task_(task) {}

  ALLFOLD_HOST_DEVICE void run() {
    if (task_.first_step == 0 && index() == 0 && block_.thread() == block_.threads() / 2) begin();
    const ChunkOutcome outcome = task_.is_message() ? run_message() : run_chunks();
    if (outcome >= ChunkOutcome::failed) [[unlikely]]
      protocol::close_epochs(block_, task_.at);
    // A call that pauses leaves the rest to its last kernel, which is refused after a failure.
    if (!task_.pause) end(outcome);
  }

 private:
  // `SlotCursor::ended` has four counts of 16 bits.
  static constexpr std::uint64_t one_ended = 1;
  static constexpr std::uint64_t one_failed = one_ended << 16U;
  static constexpr std::uint64_t one_refused = one_failed << 16U;
  static constexpr std::uint64_t one_call = one_refused << 16U;
  static constexpr int count_of(std::uint64_t tally, std::uint64_t unit) {
    return static_cast<int>(tally / unit % one_failed);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE ProgramWorkspace& work() const {
    return program_workspace(block_);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Program& program() const { return work().program; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int index() const { return work().index; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int blocks() const { return work().blocks; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::CallCounter& counter() const {
    return task_.is_message() ? program().proxy.cursors->messages(task_.kind(), task_.peer)
                              : task_.at.progress().collectives;
  }

  /// For one thread.
  ALLFOLD_HOST_DEVICE void begin() {
    const std::uint64_t begun = block_.fetch_add(counter().begun, 1) + 1;
    work().begun = begun;
    protocol::count_replay(block_, {&task_.at.progress().replays, task_.at.replay_weight});
    if constexpr (T::logs_waits) block_.write(counter().began_at, block_.nanoseconds());
    if (task_.is_message()) return;
    protocol::ProxyMailbox& mailbox = *program().proxy.mailbox;
    block_.write(mailbox.running.call, task_.at.call);
    protocol::write_signature(block_, mailbox.running.signature, task_.at.signature);
    block_.write(mailbox.running.serial, task_.at.serial.bits);
    block_.write(mailbox.begun_collectives, begun);
  }

  ALLFOLD_HOST_DEVICE bool has_failed() {
    return !block_.sync_all(block_.thread() != 0 || !protocol::has_failed(block_, task_.at));
  }

  ALLFOLD_HOST_DEVICE ChunkOutcome run_message() {
    protocol::EpochCell& lock = program().proxy.cursors->slots[program().first_slot + index()].lock;
    std::uint32_t epoch = 0;
    if (has_failed() || !protocol::take_epoch(block_, task_.at, lock, epoch))
      return ChunkOutcome::refused;
    const ChunkOutcome outcome = run_chunks();
    protocol::return_epoch(block_, lock, epoch);
    return outcome;
  }

  /// Ranks may have different numbers of blocks. All take their chunks in ascending order, so the
  /// lowest unfinished one always has everyone's attention.
  ALLFOLD_HOST_DEVICE ChunkOutcome run_chunks() {
    // Only a call whose blocks have one lane each pauses.
    std::uint32_t number = index();
    if (task_.first_step != 0) number += (task_.first_step - 1) / program().waits * task_.channels;
    // Every lane has a first chunk.
    if (index() >= task_.channels ||
        number >= std::max<std::uint32_t>(program().chunks, task_.channels))
      return has_failed() ? ChunkOutcome::refused : ChunkOutcome::finished;
    for (bool is_first = true;; is_first = false) {
      ScheduledChunk<T> chunk(block_, task_, number);
      const bool resumes = is_first && task_.first_step != 0;
      const ChunkOutcome outcome =
          chunk.run(resumes ? (task_.first_step - 1) % program().waits + 1 : 0);
      if (outcome == ChunkOutcome::refused && !is_first) return ChunkOutcome::failed;
      if (outcome != ChunkOutcome::finished) return outcome;
      const int lane = static_cast<int>(number % task_.channels);
      number += lane + blocks() < task_.channels ? blocks() : task_.channels - lane + index();
      if (number >= std::max<std::uint32_t>(chunk.chunks_on_host(), task_.channels)) return outcome;
      block_.sync();
    }
  }

  /// The last block to end its share ends the call, so nothing else is writing its output then.
  ALLFOLD_HOST_DEVICE void end(ChunkOutcome outcome) {
    // The calls that are queued behind a failure must drain quickly, so all their blocks fill.
    if (outcome == ChunkOutcome::refused) [[unlikely]]
      fill(index(), blocks());
    std::uint64_t tally = one_ended + (outcome >= ChunkOutcome::failed ? one_failed : 0) +
                          (outcome == ChunkOutcome::refused ? one_refused : 0);
    std::uint64_t& ended = program().proxy.cursors->slots[program().first_slot].ended;
    block_.sync();
    if (blocks() > 1) {
      if (block_.thread() == 0) {
        block_.fence(task_.at.system_scope);
        block_.shared_word() = block_.fetch_add(ended, tally) + tally;
        block_.acquire(task_.at.system_scope);
      }
      block_.sync();
      tally = block_.shared_word();
    }
    const std::uint64_t next_call = (tally / one_call + 1) * one_call;
    if (count_of(tally, one_ended) != blocks()) return await_last_block(ended, next_call);

    const bool is_failure = count_of(tally, one_failed) != 0;
    if (is_failure && count_of(tally, one_refused) != blocks()) [[unlikely]]
      fill(0, 1);
    block_.sync();
    if (block_.thread() == 0) {
      is_failure ? record_failure() : record_success();
      if (blocks() > 1) {
        if (task_.is_followed) block_.fence(task_.at.system_scope);
        block_.write(ended, next_call);
      }
      if (is_failure) hold_stream(block_, task_.at);
    }
    block_.sync();
  }

  ALLFOLD_HOST_DEVICE void await_last_block(const std::uint64_t& ended, std::uint64_t next_call) {
    if (task_.is_followed && block_.thread() == 0) {
      while (block_.read(ended) / one_call != next_call / one_call) {
      }
      block_.fence(task_.at.system_scope);
    }
    block_.sync();
  }

  ALLFOLD_HOST_DEVICE void fill(std::size_t part, std::size_t parts) {
    // A peer that reads this rank's input in place must first be able to see that it has failed.
    block_.fence(task_.at.system_scope);
    block_.sync();
    fill_written(block_, task_, program().proxy.rank, program().proxy.ranks, part, parts);
  }

  // These two are for one thread.
  ALLFOLD_HOST_DEVICE void record_success() {
    protocol::ProxyMailbox& mailbox = *program().proxy.mailbox;
    const std::uint64_t finished =
        index() == 0 && task_.first_step == 0 ? work().begun : block_.read(counter().begun);
    block_.write(task_.is_message() ? mailbox.finished_messages(task_.kind(), task_.peer)
                                    : mailbox.finished_collectives,
                 finished);
    if constexpr (T::logs_waits) log_call(finished);
  }

  ALLFOLD_HOST_DEVICE void log_call(std::uint64_t number) {
    const protocol::Endpoint& at = task_.at;
    const std::uint64_t began = block_.read(counter().began_at);
    const std::uint64_t since = task_.is_message() ? began : block_.read(at.progress().last_end);
    const std::uint64_t now = block_.nanoseconds();
    if (now - since >= protocol::shortest_logged_period)
      protocol::log_wait(block_, at, began, task_.peer, true, task_.is_message() ? 0 : number,
                         since);
    if (task_.is_message()) return;
    block_.write(at.progress().last_end, now);
    block_.write(*at.key, static_cast<std::uint32_t>(number));
  }

  ALLFOLD_HOST_DEVICE void record_failure() {
    if (block_.read(counter().first_failed) == 0)
      record_first_failure(block_, task_, counter(), block_.read(counter().begun));
  }

  T& block_;
  const GpuTask& task_;
};

/// Brings a program into the block's workspace, with its lists if they fit.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void load_program(T& block, const std::byte* start, std::uint32_t bytes) {
  using Word = std::uint64_t;
  ProgramWorkspace& work = program_workspace(block);
  const bool fits = bytes <= sizeof work.program + sizeof work.lists;
  auto* const copy = reinterpret_cast<std::byte*>(&work);
  for (std::uint32_t at = block.thread() * sizeof(Word); at < (fits ? bytes : sizeof work.program);
       at += block.threads() * sizeof(Word))
    *reinterpret_cast<Word*>(copy + at) = *reinterpret_cast<const Word*>(start + at);
  if (block.thread() == 0) work.start = fits ? copy : start;
}

/// Runs the share of block `index` of `blocks`. The task's `program_at` counts from `payload`. It
/// reads the program before `await_earlier_kernels`.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void run_scheduled(T& block, const GpuTask& task, const std::byte* payload,
                                       int index, int blocks) {
  load_program(block, payload + task.program_at, task.program_bytes);
  if (block.thread() == 0) {
    program_workspace(block).index = index;
    program_workspace(block).blocks = blocks;
  }
  block.await_earlier_kernels();
  block.sync();
  ScheduledShare<T>(block, task).run();
}

}  // namespace allfold::algorithms
