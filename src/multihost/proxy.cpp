#include "multihost/proxy.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "gpu/runtime/mismatch.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::multihost {
namespace {

static_assert(2 * plan::most_gpu_lanes <= transport::network_channels);

void store_word(std::uint64_t& word, std::uint64_t value) {
  std::atomic_ref{word}.store(value, std::memory_order_release);
}

/// What the sender's call has as its signature.
Signature sent_signature(const protocol::TransferRequest& asked, int rank) {
  const Signature& own = asked.signature;
  if (own.kind() != CallKind::recv) return own;
  return asked.serial.toggled(own.expected_by(rank));
}

Error mismatch_in(const ProxyTransfer& transfer, const transport::MessageHeader& theirs, int rank) {
  const protocol::TransferRequest& asked = transfer.asked;
  const Signature ours = asked.serial.toggled(asked.signature);
  if (theirs.signature != transfer.request.header.signature)
    return gpu::mismatch_between(asked.call, rank, ours, asked.serial, asked.peer,
                                 theirs.signature);
  if (has_pairwise_counts(ours.kind()) && theirs.piece_count != asked.total) {
    return piece_mismatch({.kind = ours.kind(), .type = ours.type(), .number = asked.call},
                          asked.peer, theirs.piece_count, rank, asked.total);
  }
  return earlier_mismatch(asked.call, ours, rank, asked.peer);
}

}  // namespace

/// Serves one queue over one connection. It may outlive its proxy, but not without being closed.
class Proxy::QueueServer final : public ProxyClient {
 public:
  QueueServer(Proxy& proxy, int index, std::unique_ptr<transport::NetworkTransport> connection)
      : transport(std::move(connection)),
        proxy_(proxy),
        mailbox_(*proxy.memory_.mailbox),
        index_(index) {}

  ProxyActivity poll() override {
    // A thread that polls would take the lock again before any other had woken up.
    if (pauses.load() != 0) return ProxyActivity::waiting;
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return ProxyActivity::waiting;
    if (!transport || proxy_.monitor_.failed()) return ProxyActivity::none;
    try {
      return serve();
    } catch (...) {
      proxy_.monitor_.fail(as_seen_by_peers(std::current_exception(), proxy_.monitor_.rank()));
      return ProxyActivity::none;
    }
  }

  /// How many threads want the lock, or have it, for a `Pause`.
  std::atomic<int> pauses{0};
  std::mutex mutex;
  /// In the order of their requests, which is the order in which a channel serves them.
  std::list<ProxyTransfer> transfers;
  /// Null once it is closed. Declared after the requests that it points to.
  std::unique_ptr<transport::NetworkTransport> transport;

 private:
  ProxyActivity serve() {
    bool moved = take_requests();
    if (!transfers.empty()) moved |= advance_transfers();
    if (!transfers.empty() && transport->progress()) {
      advance_transfers();
      moved = true;
    }
    // Only the first thread looks out for kernels while the others have nothing to do.
    if (index_ == 0) wake_other_threads();
    if (moved) return ProxyActivity::moving;
    const bool expects_more =
        !transfers.empty() || (index_ == 0 && (proxy_.has_graphs_ || proxy_.has_eager_calls()));
    if (expects_more) return ProxyActivity::waiting;
    return index_ == 0 ? ProxyActivity::lingering : ProxyActivity::none;
  }

  /// Null unless the queue has a request. Any thread.
  [[nodiscard]] const protocol::TransferRequest* next_request() const {
    const std::uint64_t taken = taken_.load(std::memory_order_relaxed);
    protocol::PostedRequest& entry =
        mailbox_.queues[index_][taken % protocol::ProxyMailbox::queue_entries];
    return load_word(entry.ticket) == taken + 1 ? &entry.request : nullptr;
  }

  void wake_other_threads() const {
    const int lanes = proxy_.expected_lanes_.load(std::memory_order_relaxed) != 0
                          ? proxy_.expected_lanes_.exchange(0)
                          : 0;
    for (int other = 1; other < std::ssize(proxy_.threads_); ++other) {
      ProxyThread& thread = *proxy_.threads_[other];
      if (thread.is_asleep() &&
          (other < lanes || proxy_.servers_[other]->next_request() != nullptr))
        thread.wake();
    }
  }

  bool take_requests() {
    const std::size_t before = transfers.size();
    while (const protocol::TransferRequest* asked = next_request()) {
      if (spare_.empty()) spare_.emplace_back();
      spare_.front() = {*asked, request_for(*asked), coarse_nanoseconds()};
      transfers.splice(transfers.end(), spare_, spare_.begin());
      store_word(mailbox_.taken[index_].value, ++taken_);
      count_unfinished(1);
    }
    return transfers.size() != before;
  }

  [[nodiscard]] transport::TransportRequest request_for(
      const protocol::TransferRequest& asked) const {
    const gpu::ProxyMemory& memory = proxy_.memory_;
    return {asked.peer,
            asked.lane + (is_point_to_point(asked.signature.kind()) ? plan::most_gpu_lanes : 0),
            asked.sends,
            (asked.on_gpu && asked.bytes != 0 ? memory.network_on_gpu : memory.network).data() +
                asked.offset,
            {0, sent_signature(asked, proxy_.monitor_.rank()), asked.total, asked.bytes}};
  }

  bool advance_transfers() {
    health::Monitor& monitor = proxy_.monitor_;
    bool moved = false;
    for (auto next = transfers.begin(); next != transfers.end();) {
      const auto transfer = next++;
      transport::TransportRequest& request = transfer->request;
      // The socket would take a replayed send to a lost rank, and nobody would ever know.
      if (transfer->asked.signature.kind() == CallKind::send && monitor.has_heard_of_loss() &&
          monitor.is_lost(request.peer) && !transfer->has_begun)
        continue;
      transfer->has_begun = true;
      moved |= transport->advance(request);
      if (request.unexpected) mismatch_in(*transfer, *request.unexpected, monitor.rank()).raise();
      if (!request.done) continue;
      std::atomic_ref{mailbox_.done[transfer->asked.slot].value}.fetch_add(1);
      if (!request.sends) monitor.links().add(request.peer, request.header.bytes, request.transit);
      spare_.splice(spare_.begin(), transfers, transfer);
      count_unfinished(-1);
    }
    return moved;
  }

  void count_unfinished(int change) {
    if (!proxy_.memory_.is_time_sliced) return;
    const std::lock_guard lock(proxy_.gate_mutex_);
    proxy_.unfinished_ += change;
    store_word(mailbox_.gate.value, proxy_.unfinished_ == 0 ? 1 : 0);
  }

  Proxy& proxy_;
  protocol::ProxyMailbox& mailbox_;
  int index_;
  std::atomic<std::uint64_t> taken_{0};
  std::list<ProxyTransfer> spare_;
};

Proxy::Pause::Pause(Proxy& proxy) : proxy_(proxy) {
  for (const auto& server : proxy.servers_) ++server->pauses;
  for (const auto& server : proxy.servers_) server->mutex.lock();
}

Proxy::Pause::~Pause() {
  for (const auto& server : proxy_.servers_) {
    server->mutex.unlock();
    --server->pauses;
  }
}

bool Proxy::Pause::is_closed() const { return !proxy_.servers_[0]->transport; }

void Proxy::Pause::progress() const {
  constexpr int most_polls = 16;
  keep_standard_descriptors_taken();
  for (const auto& server : proxy_.servers_) {
    for (int poll = 0;
         poll < most_polls && server->transfers.empty() && server->transport->progress(); ++poll) {
    }
  }
}

std::vector<const ProxyTransfer*> Proxy::Pause::transfers() const {
  std::vector<const ProxyTransfer*> all;
  for (const auto& server : proxy_.servers_) {
    for (const ProxyTransfer& transfer : server->transfers) all.push_back(&transfer);
  }
  return all;
}

Proxy::Proxy(health::Monitor& monitor, const gpu::ProxyMemory& memory,
             std::vector<std::unique_ptr<transport::NetworkTransport>> transports)
    : monitor_(monitor), memory_(memory) {
  open_gate();
  for (int index = 0; index < std::ssize(transports); ++index) {
    servers_.push_back(std::make_shared<QueueServer>(*this, index, std::move(transports[index])));
    threads_.push_back(ProxyThread::get(index));
  }
  try {
    for (std::size_t index = 0; index < servers_.size(); ++index)
      threads_[index]->add(servers_[index]);
  } catch (...) {
    close(nullptr);
    throw;
  }
}

void Proxy::expect_call(int lanes, std::size_t bytes, bool is_captured) {
  if (is_captured) {
    has_graphs_ = true;
  } else {
    ++eager_calls_;
  }
  // Waking a thread takes longer than a launch. So the first thread wakes the others, and a call
  // that takes much longer than a nap lets that end by itself.
  constexpr std::size_t longer_than_a_nap = 2 << 20;
  if (!is_captured && lanes > 1) expected_lanes_.store(lanes, std::memory_order_relaxed);
  if (bytes < longer_than_a_nap || !threads_[0]->is_napping()) threads_[0]->wake();
}

// Replays count among the finished calls too, but then the proxy is always looking.
bool Proxy::has_eager_calls() const {
  const std::uint64_t launched = eager_calls_.load();
  if (launched <= finished_calls_.load(std::memory_order_relaxed)) return false;
  protocol::ProxyMailbox& mailbox = *memory_.mailbox;
  std::uint64_t finished = load_word(mailbox.finished_collectives);
  for (int peer = 0; peer < monitor_.size() && finished < launched; ++peer) {
    finished += load_word(mailbox.finished_messages(CallKind::send, peer)) +
                load_word(mailbox.finished_messages(CallKind::recv, peer));
  }
  finished_calls_.store(finished, std::memory_order_relaxed);
  return finished < launched;
}

void Proxy::open_gate() { store_word(memory_.mailbox->gate.value, 1); }

void Proxy::close(const std::function<bool(int)>& is_worth_waiting) {
  {
    const Pause pause(*this);
    if (pause.is_closed()) return;
    for (const auto& server : servers_) {
      if (!is_worth_waiting || !server->transfers.empty()) continue;
      // A peer that is closing too may be waiting for an answer on another connection.
      server->transport->flush([&](int peer) {
        if (!is_worth_waiting(peer)) return false;
        for (const auto& other : servers_) {
          if (other != server) other->transport->progress();
        }
        return true;
      });
    }
    for (const auto& server : servers_) server->transport.reset();
  }
  for (std::size_t index = 0; index < servers_.size(); ++index)
    threads_[index]->remove(*servers_[index]);
}

}  // namespace allfold::multihost
