#include "post.hpp"

#include <algorithm>
#include <cstring>

#include "background.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

std::string describe(const Buffer& buffer) {
  return c10::str(buffer.count, " × ", name(buffer.type));
}

UsageError closed_error() { return UsageError("this process group has been destroyed"); }

}  // namespace

Post::Post(const Seat& seat)
    : rank_(seat.rank),
      comm_(seat.size, seat.rank, seat.id_for("post"), {Device::cpu(), seat.timeout.load()}),
      peers_(seat.size) {}

WorkPtr Post::send(const at::Tensor& tensor, int peer, int tag) {
  const auto work = c10::make_intrusive<HostWork>(
      rank_, Operation{c10d::OpType::SEND, "allfold:send", tensor, tensor});
  const ConstBuffer data = work->staging().read(tensor);
  const auto envelope = std::make_shared<Envelope>(
      Envelope{tag, static_cast<std::int64_t>(data.count), static_cast<std::int64_t>(data.type)});
  std::unique_lock lock(mutex_);
  if (closed_) throw closed_error();
  const Request request = allfold::async([&] {
    comm_.send(*envelope, peer);
    comm_.send(data, peer);
  });
  lock.unlock();
  request.on_done([envelope](const std::exception_ptr&) {});
  work->follow(request);
  return work;
}

WorkPtr Post::receive(const at::Tensor& tensor, int source, int tag) {
  const bool from_any = source == any_source;
  const auto work = c10::make_intrusive<HostWork>(
      rank_, from_any
                 ? Operation{c10d::OpType::RECVANYSOURCE, "allfold:recvAnySource", tensor, tensor}
                 : Operation{c10d::OpType::RECV, "allfold:recv", tensor, tensor});
  const Receive wanted{work, work->staging().write(tensor), source, tag, Clock::now()};
  std::unique_lock lock(mutex_);
  if (closed_) throw closed_error();
  const auto letter = std::ranges::find_if(
      letters_, [&](const Letter& kept) { return wanted.takes(kept.source, kept.tag); });
  if (letter != letters_.end()) {
    const Letter found = std::move(*letter);
    letters_.erase(letter);
    lock.unlock();
    deliver(found, wanted);
    return work;
  }
  receives_.push_back(wanted);
  const bool watched = !from_any || std::exchange(watching_, true);
  lock.unlock();
  if (!watched) in_background([post = shared_from_this()] { post->watch(); });
  if (from_any) {
    news_.notify_one();
  } else {
    listen(source);
  }
  return work;
}

void Post::close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  // Nothing else ends the wait for an envelope.
  const auto is_directed = [](const Receive& receive) { return receive.source != any_source; };
  if (std::ranges::any_of(receives_, is_directed)) comm_.abort();
  lock.unlock();
  fail_receives(std::make_exception_ptr(closed_error()));
  comm_.destroy();
}

template <class Step>
void Post::or_fail_receives(const Step& step) {
  try {
    step();
  } catch (...) {
    // The data of an open envelope must not pass for the next envelope.
    comm_.abort();
    fail_receives(std::current_exception());
  }
}

void Post::fail_receives(const std::exception_ptr& failure) {
  std::unique_lock lock(mutex_);
  const std::list<Receive> failed = std::exchange(receives_, {});
  for (Peer& peer : peers_) peer.busy = false;
  lock.unlock();
  for (const Receive& receive : failed) receive.work->end(failure);
}

bool Post::has_receive_from(int source) const {
  return std::ranges::count(receives_, source, &Receive::source) > 0;
}

bool Post::has_envelope(int peer) {
  try {
    return comm_.has_message(peer);
  } catch (const Error& error) {
    if (comm_.error()) throw;
    // Another rank may yet send.
    if (!first_loss_) first_loss_ = error;
    return false;
  }
}

void Post::listen(int peer) {
  or_fail_receives([&] {
    std::unique_lock lock(mutex_);
    if (closed_ || peers_[peer].busy) return;
    // A receive cannot be taken back, so ask only for an envelope that must come or has come.
    if (!has_receive_from(peer) && !(has_receive_from(any_source) && has_envelope(peer))) return;
    const Request request = allfold::async([&] { comm_.recv(peers_[peer].envelope, peer); });
    peers_[peer].busy = true;
    lock.unlock();
    when_done(request, [post = shared_from_this(), peer](const std::exception_ptr& failure) {
      if (failure) return post->fail_receives(failure);
      post->or_fail_receives([&] { post->open_envelope(peer); });
    });
  });
}

void Post::open_envelope(int peer) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  const auto tag = static_cast<int>(peers_[peer].envelope[0]);
  Buffer data{nullptr, static_cast<std::size_t>(peers_[peer].envelope[1]),
              static_cast<DataType>(peers_[peer].envelope[2])};
  const auto match = std::ranges::find_if(
      receives_, [&](const Receive& receive) { return receive.takes(peer, tag); });
  at::Tensor memory;
  if (match != receives_.end()) {
    // If the sizes differ, Allfold says so, on both ranks.
    data = match->buffer;
  } else {
    memory = at::empty({static_cast<std::int64_t>(data.bytes())}, at::kByte);
    data.data = memory.data_ptr();
  }
  const Request request = allfold::async([&] { comm_.recv(data, peer); });
  c10::intrusive_ptr<HostWork> work;
  if (match != receives_.end()) {
    work = std::move(match->work);
    work->set_source(peer);
    receives_.erase(match);
  } else {
    letters_.push_back({peer, tag, memory, data, request});
  }
  lock.unlock();
  when_done(request,
            [post = shared_from_this(), peer, work, memory](const std::exception_ptr& failure) {
              std::unique_lock lock(post->mutex_);
              post->peers_[peer].busy = false;
              lock.unlock();
              if (work) work->end(failure);
              post->listen(peer);
            });
}

void Post::deliver(const Letter& letter, const Receive& receive) const {
  receive.work->set_source(letter.source);
  when_done(letter.arrival, [letter, receive, rank = rank_](std::exception_ptr failure) {
    const Buffer& from = letter.buffer;
    const Buffer& to = receive.buffer;
    if (!failure && (from.count != to.count || from.type != to.type)) {
      failure = std::make_exception_ptr(
          MismatchError(c10::str("rank ", letter.source, " sent ", describe(from), " with tag ",
                                 letter.tag, ", but rank ", rank, " receives ", describe(to))));
    }
    if (!failure && to.count > 0) std::memcpy(to.data, from.data, to.bytes());
    receive.work->end(failure);
  });
}

/// Polls every peer for as long as there is a receive from any source.
void Post::watch() {
  using std::chrono::microseconds;
  // What a rank on another host has sent may come after the news of its end.
  constexpr std::chrono::milliseconds time_to_arrive{500};
  Clock::time_point last_hope = Clock::now();
  for (;;) {
    for (int peer = 0; peer < std::ssize(peers_); ++peer) listen(peer);
    std::unique_lock lock(mutex_);
    const auto oldest = std::ranges::find(receives_, any_source, &Receive::source);
    if (oldest == receives_.end()) {
      watching_ = false;
      return;
    }
    const std::vector<int> lost = comm_.lost_ranks();
    if (lost.empty() || lost.size() + 1 < peers_.size() || std::ranges::any_of(peers_, &Peer::busy))
      last_hope = Clock::now();
    if (Clock::now() - last_hope >= time_to_arrive) {
      // Nobody is left to send. A receive from one of them fails with the cause.
      oldest->source =
          first_loss_ && !first_loss_->ranks().empty() ? first_loss_->ranks()[0] : lost[0];
      continue;
    }
    const Clock::duration waited = Clock::now() - oldest->since;
    const auto timeout = *comm_.options().timeout;
    if (waited < timeout) {
      news_.wait_for(
          lock, std::clamp<Clock::duration>(waited / 16, microseconds{10}, microseconds{2000}));
      continue;
    }
    const Receive late = std::move(*oldest);
    receives_.erase(oldest);
    const std::string loss = first_loss_ ? c10::str("; ", first_loss_->what()) : "";
    lock.unlock();
    late.work->end(std::make_exception_ptr(
        TimeoutError(c10::str("no rank sent rank ", rank_, " a message with tag ", late.tag,
                              " within ", timeout.count(), " s", loss))));
  }
}

}  // namespace allfold::pytorch
