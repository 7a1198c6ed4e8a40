// The calls across hosts in which every rank sends straight to its peers. That serves any route
// that only copies.
#include <algorithm>
#include <utility>

#include "core/route.hpp"
#include "plan/schedule_builder.hpp"

namespace allfold::plan {
namespace {

class DirectExchange {
 public:
  explicit DirectExchange(ScheduleBuilder& builder)
      : builder_(builder),
        route_(builder.call, builder.rank, builder.hosts.ranks()),
        members_(builder.hosts.members(builder.host)) {}

  void offer_to_host() {
    for (int index = 0; index < std::ssize(members_); ++index) {
      if (index == builder_.index || !route_.sends_to(members_[index])) continue;
      const Extent piece = route_.piece_to(members_[index]);
      builder_.offer(piece.offset, index * builder_.plan.step, builder_.share(piece.count));
    }
  }

  void copy_from_host() {
    const Call& call = builder_.call;
    for (int index = 0; index < std::ssize(members_); ++index) {
      if (!route_.receives_from(members_[index]) || (index == builder_.index && call.in_place))
        continue;
      const Extent piece = route_.piece_from(members_[index]);
      // With even pieces, which alone go zero-copy, every input has this rank's at the same offset.
      const std::size_t offset = route_.piece_to(builder_.rank).offset;
      builder_.copy(builder_.offered(index, offset, builder_.index * builder_.plan.step),
                    builder_.output(piece.offset), builder_.share(piece.count));
    }
  }

  /// Two ranks meet in the step that holds the sum of their numbers. So in place, a piece has been
  /// sent by the time that the one which replaces it comes.
  void start_step(int first_sum) {
    const int ranks = builder_.hosts.ranks();
    std::size_t used = 0;
    for (int sum = first_sum; sum < std::min(first_sum + direct_peers_in_step, ranks); ++sum) {
      const int peer = (sum + ranks - builder_.rank) % ranks;
      if (builder_.hosts.of(peer) == builder_.host) continue;
      if (route_.sends_to(peer)) send(peer, used);
      if (route_.receives_from(peer)) receive(peer, used);
      ++used;
    }
    builder_.start();
  }

  void end_step() {
    builder_.wait();
    for (const Arrival& arrival : std::exchange(arrivals_, {})) {
      builder_.copy(arrival.place, builder_.output(arrival.piece.offset),
                    builder_.share(arrival.piece.count));
    }
  }

 private:
  struct Arrival {
    BufferRef place;
    Extent piece;
  };

  /// Every step uses the same buffers, and never one for both directions.
  BufferRef buffer(std::vector<BufferRef>& buffers, std::size_t number) {
    while (buffers.size() <= number)
      buffers.push_back(builder_.allocate(BufferKind::network, builder_.plan.step));
    return buffers[number];
  }

  void send(int peer, std::size_t number) {
    const Extent piece = route_.piece_to(peer);
    const Length length = builder_.share(piece.count);
    const Call& call = builder_.call;
    BufferRef place = builder_.input(piece.offset);
    if (builder_.topology.stages_transfers ||
        (call.in_place && copies_over_input_in_place(call.kind))) {
      builder_.copy(place, buffer(outgoing_, number), length);
      place = outgoing_[number];
    }
    builder_.send(peer, place, length);
  }

  void receive(int peer, std::size_t number) {
    const Extent piece = route_.piece_from(peer);
    const BufferRef place = builder_.topology.stages_transfers ? buffer(incoming_, number)
                                                               : builder_.output(piece.offset);
    builder_.receive(peer, place, builder_.share(piece.count));
    arrivals_.push_back({place, piece});
  }

  ScheduleBuilder& builder_;
  Route route_;
  const std::vector<int>& members_;
  std::vector<BufferRef> outgoing_, incoming_;
  std::vector<Arrival> arrivals_;
};

}  // namespace

bool is_sent_directly(CallKind kind, const Hosts& hosts) {
  if (is_reduction(kind) || is_to_root(kind) || is_from_root(kind)) return false;
  const bool is_all_gather = is_among_all(kind) && !scatters(kind);
  return !is_all_gather || hosts.ranks() == 2;
}

void schedule_direct(ScheduleBuilder& builder) {
  const CallKind kind = builder.call.kind;
  if (moves_data(kind)) {
    DirectExchange exchange(builder);
    exchange.offer_to_host();
    for (int sum = 0; sum < builder.hosts.ranks(); sum += direct_peers_in_step) {
      exchange.start_step(sum);
      if (sum == 0) {
        builder.hop();
        exchange.copy_from_host();
      }
      exchange.end_step();
    }
  }
  // A rank that gets data from all has heard from all, unless only the two ends of a piece can
  // check its length.
  if (is_among_all(kind) && !has_pairwise_counts(kind)) return builder.hop_for_zero_copy();
  builder.hop();
  builder.begin_barrier();
  builder.end_barrier();
  builder.hop();
}

void schedule_message(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  if (call.kind == CallKind::send) {
    builder.send(call.peer, builder.input(), builder.share(call.count));
  } else {
    builder.receive(call.peer, builder.output(), builder.share(call.count));
  }
}

}  // namespace allfold::plan
