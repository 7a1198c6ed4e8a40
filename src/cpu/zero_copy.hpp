// Zero-copy: reading other ranks' buffers in place, without staging them. A rank exports a buffer
// by posting a handle, and its peers import that. Within a process any buffer can be exported.
// Between processes it must come from `allocate` (arena.hpp), or the kernel copies it
// (single_copy.hpp). Importers only read, so a rank that fails is never written to.
#pragma once

#include <memory>
#include <vector>

#include "cpu/copy.hpp"
#include "cpu/peer_arenas.hpp"
#include "cpu/scratch.hpp"
#include "cpu/single_copy.hpp"
#include "health/team.hpp"
#include "plan/cpu_plan.hpp"
#include "util/fence.hpp"

namespace allfold::cpu {

class ZeroCopy {
 public:
  /// Spans every use of imported memory, and no `co_await`. An exporter that fails returns to its
  /// caller, who may free the buffer, so it first waits until no rank in its process is reading.
  class ReadGuard {
   public:
    /// Does nothing unless `imports`.
    ReadGuard(const ZeroCopy& zero_copy, const Call& call, bool imports)
        : flag_(imports ? &zero_copy.begin_reading(call) : nullptr) {}
    ReadGuard(const ReadGuard&) = delete;
    ReadGuard& operator=(const ReadGuard&) = delete;
    ~ReadGuard() {
      if (flag_ != nullptr) flag_->store(0, std::memory_order_release);
    }

   private:
    std::atomic<std::uint32_t>* flag_;
  };

  /// Collective.
  ZeroCopy(bootstrap::Bootstrap& bootstrap, const health::Team& team, const CpuScratch& scratch,
           const plan::CpuTopology& topology);

  /// For every rank, or for one. The handle is 0 if the buffer cannot be exported.
  [[nodiscard]] BufferHandle export_buffer(const void* data, std::size_t bytes) {
    return make_handle(data, bytes, one_process_);
  }
  [[nodiscard]] BufferHandle export_to(int peer, const void* data, std::size_t bytes) {
    return make_handle(data, bytes, team_.same_process(peer));
  }

  /// For a call in which this rank may import, but exports nothing.
  void prepare_to_import() { arenas_.answer_requests(); }

  /// For a buffer that those two refuse, if its importers will only `copy` it.
  [[nodiscard]] BufferHandle export_single_copy(const void* data, std::size_t bytes) const;
  [[nodiscard]] static bool is_single_copy(BufferHandle handle);
  /// Once an importer's `copy` has been refused.
  void disable_single_copy() { single_copy_.stop_offering(); }

  /// The `bytes` at `offset` in an exported buffer, until the next `import_bytes` from that rank.
  const std::byte* import_bytes(int exporter, BufferHandle handle, std::size_t offset,
                                std::size_t bytes);

  /// The same bytes, copied. False if the kernel refused: the exporter must then stage them.
  [[nodiscard]] bool copy(int exporter, BufferHandle handle, std::size_t offset, std::size_t bytes,
                          std::byte* to, const Copier& copier);

  /// Throws if this rank has failed, or one that may export to `call`. No rank finishes a call
  /// while another reads its buffer, so one that has failed has not done its part.
  void check_exporters(const Call& call) const {
    acquire_fence();
    if (failures_.load() != 0 || team_.failed()) [[unlikely]] {
      fail_if_exporter_failed(call);
    }
  }

  /// Once the monitor has failed. Afterwards no rank's call succeeds with what it reads from this
  /// rank's buffers, and no rank of this process reads them at all.
  void revoke_exports() const;

 private:
  /// Sets the flag that exporters wait for, and returns it.
  [[nodiscard]] std::atomic<std::uint32_t>& begin_reading(const Call& call) const;
  void fail_if_exporter_failed(const Call& call) const;
  void fail_for_revoked(int exporter, const Call& call) const;
  [[nodiscard]] BufferHandle make_handle(const void* data, std::size_t bytes, bool within_process);

  const health::Team& team_;
  const CpuScratch& scratch_;
  /// Not 0 once a rank has failed. A monitor of several hosts hears of that by gossip, which is too
  /// late for a buffer that is being read, so there the ranks tell each other through `scratch_`.
  const std::atomic<std::uint32_t>& failures_;
  bool one_process_;
  SingleCopy single_copy_;
  PeerArenas arenas_;
  /// By rank, as much of its arena as this one has mapped.
  std::vector<std::shared_ptr<const Mapping>> mappings_;
};

}  // namespace allfold::cpu
