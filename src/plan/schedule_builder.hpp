// Writes a schedule. Every rank takes its steps in one common order, so that schedules cannot
// deadlock even where each send waits for its receive.
#pragma once

#include <span>
#include <vector>

#include "core/fold.hpp"
#include "plan/multihost_plan.hpp"

namespace allfold::plan {

class ScheduleBuilder {
 public:
  ScheduleBuilder(const Call& call, const MultihostTopology& topology, const MultihostPlan& plan,
                  int rank);

  [[nodiscard]] int members() const { return static_cast<int>(hosts.members(host).size()); }
  [[nodiscard]] bool is_alone() const { return members() == 1; }
  [[nodiscard]] bool is_on_rail() const { return index < plan.rails; }
  /// The rank on another host that shares this one's rail.
  [[nodiscard]] int counterpart(int other_host) const { return hosts.members(other_host)[index]; }

  /// A chunk's share of a piece that has `count` elements.
  [[nodiscard]] Length share(std::size_t count) const;
  /// A part of such a share.
  static Length part(Length whole, Extent extent);
  /// One of `parts` runs of whole grains that make up `count` elements.
  [[nodiscard]] Extent slice(std::size_t count, int position, int parts) const;

  // Offsets are in elements.
  [[nodiscard]] BufferRef after(BufferRef place, std::size_t elements) const;
  [[nodiscard]] BufferRef input(std::size_t offset = 0) const;
  [[nodiscard]] BufferRef output(std::size_t offset = 0) const;
  [[nodiscard]] BufferRef staging(std::size_t offset = 0) const;
  [[nodiscard]] BufferRef staged(int owner, std::size_t offset = 0) const;
  /// The input of a rank of this host at `offset`, which it has offered at `staged_at`.
  [[nodiscard]] BufferRef offered(int owner, std::size_t offset, std::size_t staged_at) const;
  /// In `scratch` or `network` memory.
  BufferRef allocate(BufferKind buffer, std::size_t count, Content content = Content::results);
  /// `place` itself if transfers can use it, and otherwise new memory that they can.
  BufferRef transferable(BufferRef place, std::size_t count);

  void copy(BufferRef from, BufferRef to, Length length);
  /// Only a rank knows its own scalar, so it offers the inputs of a pre-multiplied sum multiplied.
  void offer(std::size_t offset, std::size_t staged_at, Length length);
  void fold(std::span<const BufferRef> sources, BufferRef to, Length length);
  /// The fold of one source, which is a copy if that would change no bit.
  void convert(BufferRef from, BufferRef to, Length length);
  /// Lets the next copy read what the last one has written.
  void await_copy();
  void hop();
  /// A last hop that only lets the ranks work zero-copy, if the call is long enough to gain by it.
  void hop_for_zero_copy();

  /// These two go through `network` memory where they must. They start at the next `start`.
  void send(int peer, BufferRef from, Length length);
  void receive(int peer, BufferRef to, Length length);
  void start();
  void wait();

  /// Between two hops, these make sure that the host hears from all others. The first round shares
  /// the next `wait`. It leaves out `sender`'s transfer, if that host sends data to the next
  /// anyway.
  void begin_barrier(int sender = -1);
  void end_barrier();

  Schedule finish();

  const Call& call;
  const MultihostTopology& topology;
  const MultihostPlan& plan;
  const Hosts& hosts;
  const HostTree& tree;
  const int rank;
  const int host;
  /// The rank's number on its host.
  const int index;

 private:
  struct PendingTransfer {
    OperationKind kind;
    int peer;
    BufferRef place;
    Length length;
  };
  /// Takes what a receive has brought to where it belongs.
  struct PendingCopy {
    BufferRef from, to;
    Length length;
  };

  [[nodiscard]] bool offers_partials() const { return call.op == Op::premul_sum; }
  void add(OperationKind kind, Length length, std::span<const BufferRef> refs, int peer = 0);

  Schedule schedule_;
  std::vector<PendingTransfer> transfers_;
  std::vector<PendingCopy> deliveries_;
  bool has_transfers_under_way_ = false;
  bool has_offered_ = false;
  int hops_ = 0;
};

// reductions.cpp
void schedule_sliced_reduction(ScheduleBuilder& builder);
void schedule_reduce_scatter(ScheduleBuilder& builder);

// data_movement.cpp
void schedule_all_gather(ScheduleBuilder& builder);
void schedule_gather(ScheduleBuilder& builder);
void schedule_scatter(ScheduleBuilder& builder);
void schedule_broadcast(ScheduleBuilder& builder);

// direct.cpp
inline constexpr int direct_peers_in_step = 32;
/// Whether every rank of a collective sends straight to its peers.
bool is_sent_directly(CallKind kind, const Hosts& hosts);
void schedule_direct(ScheduleBuilder& builder);
void schedule_message(ScheduleBuilder& builder);

}  // namespace allfold::plan
