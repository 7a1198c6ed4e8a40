// Starting and matching messages. message_progress.cpp has who moves them on, and for how long.
#include "tag_matcher.hpp"

#include <algorithm>
#include <cstring>

#include "allfold/stand_in.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

/// A message this short is whole when it shows, or follows at once, so receiving it waits for no
/// call.
constexpr std::size_t longest_short_message = 256;
/// A busy peer gives way to the others after this many.
constexpr int most_messages_in_a_row = 32;
/// Beyond this, the unexpected messages of a peer make it wait.
constexpr std::size_t most_unexpected_bytes = 32 << 20;

std::size_t cost_of(std::size_t message_bytes) { return message_bytes + 256; }

std::string describe(const Buffer& buffer) {
  return c10::str(buffer.count, " × ", name(buffer.type));
}

}  // namespace

MessageWork::MessageWork(int rank, const TorchOperation& operation, int peer, Tag tag)
    : CpuWork(rank, operation, Staging::on_host(operation.device())),
      is_send_(operation.type == c10d::OpType::SEND),
      peer_(peer),
      tag_(tag) {
  if (is_send_) {
    const ConstBuffer data = staging().read(operation.inputs);
    buffer_ = {const_cast<void*>(data.data), data.count, data.type};
    envelope_ = {tag, static_cast<std::int64_t>(data.count), static_cast<std::int64_t>(data.type)};
  } else {
    buffer_ = staging().write(operation.outputs);
  }
  staging().copy_in();
}

TagMatcher::TagMatcher(Communicator comm, Milliseconds timeout)
    : rank_(comm.rank()), timeout_(timeout), peers_(comm.size()), comm_(std::move(comm)) {
  comm_.set_timeout(no_timeout);
}

TagMatcher::~TagMatcher() {
  if (is_moving_data()) comm_.abort();
}

void TagMatcher::check_arguments(const Calls& calls) {
  const std::lock_guard lock(mutex_);
  allfold::group_start();
  const auto discard = c10::make_scope_exit(allfold::group_discard);
  try {
    calls(comm_, {});
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::invalid_argument) throw;
  }
}

void TagMatcher::start(const MessagePtr& work) {
  if (std::in_range<int>(work->tag_)) has_served_program_.store(true, std::memory_order_relaxed);
  Lock lock(mutex_);
  if (is_closed_) throw destroyed_error();
  if (failure_) std::rethrow_exception(failure_);
  work->matcher_ = weak_from_this();
  if (work->is_send_) {
    start_send(work);
  } else {
    start_receive(work);
  }
  if (finished_messages_.empty()) return request_thread(lock);
  end_finished_messages(lock);
}

MessagePtr TagMatcher::start_own(c10d::OpType type, const at::Tensor& tensor, int peer, Tag tag) {
  auto work = c10::make_intrusive<MessageWork>(
      rank_, TorchOperation{type, "", tensor, tensor, false}, peer, tag);
  start(work);
  return work;
}

std::optional<Error> TagMatcher::error() {
  try {
    if (const std::lock_guard lock(mutex_); failure_ && comm_) std::rethrow_exception(failure_);
  } catch (const Error& error) {
    return error;
  } catch (const std::exception&) {
    // That has aborted the communicator.
  }
  return comm_.error();
}

void TagMatcher::start_send(const MessagePtr& work) {
  // Trying it would fail the communicator, and with it the messages of other ranks.
  if (const std::optional<Error> end = comm_.end_of_messages(work->peer_)) {
    finished_messages_.push_back({work, std::make_exception_ptr(*end), {}});
    return;
  }
  work->request_ = allfold::async([&] {
    comm_.send(work->envelope_, work->peer_);
    comm_.send(work->buffer_, work->peer_);
  });
  std::list<MessagePtr>& sends = peers_[work->peer_].sends;
  if (sends.empty() && Adapter::is_done(*work->request_))
    return finished_messages_.push_back({work, failure_of(*work->request_), {}});
  sends.push_back(work);
  active_.insert(work->peer_);
}

void TagMatcher::start_receive(const MessagePtr& work) {
  const int source = work->peer_;
  const bool is_from_any = source == MessageWork::any_source;
  auto kept = unexpected_.lower_bound({work->tag_, is_from_any ? first_source_ : source});
  if (is_from_any && (kept == unexpected_.end() || kept->first.first != work->tag_))
    kept = unexpected_.lower_bound({work->tag_, 0});
  if (kept != unexpected_.end() && kept->first.first == work->tag_ &&
      (is_from_any || kept->first.second == source)) {
    if (is_from_any) first_source_ = (kept->first.second + 1) % std::ssize(peers_);
    MessagePeer& sender = peers_[kept->first.second];
    sender.unexpected_bytes -= cost_of(kept->second.buffer.bytes());
    sender.held_since = time_;
    if (sender.unexpected_bytes == 0) sender.extra_bytes = 0;
    finished_messages_.push_back({work, nullptr, std::move(unexpected_.extract(kept).mapped())});
    return;
  }
  work->number_ = ++receives_made_;
  receives_.emplace(Key{work->tag_, source}, work);
  if (is_from_any) {
    ++receives_from_any_;
  } else {
    ++peers_[source].receives;
    active_.insert(source);
  }
}

/// The oldest receive that such a message matches, or null.
MessagePtr TagMatcher::take_receive(Tag tag, int source) {
  auto oldest = receives_.end();
  for (const Key& key : {Key{tag, source}, Key{tag, MessageWork::any_source}}) {
    const auto first = receives_.lower_bound(key);
    if (first == receives_.end() || first->first != key) continue;
    if (oldest == receives_.end() || first->second->number_ < oldest->second->number_)
      oldest = first;
  }
  if (oldest == receives_.end()) return nullptr;
  if (oldest->first.second == MessageWork::any_source) {
    --receives_from_any_;
    first_source_ = (source + 1) % std::ssize(peers_);
  } else {
    --peers_[source].receives;
  }
  return std::move(receives_.extract(oldest).mapped());
}

/// Whether anything moved between this rank and `rank`.
bool TagMatcher::advance(int rank) {
  MessagePeer& peer = peers_[rank];
  bool moved = false;
  for (; !peer.sends.empty() && peer.sends.front()->request_->done(); peer.sends.pop_front()) {
    const std::exception_ptr failure = failure_of(*peer.sends.front()->request_);
    finished_messages_.push_back({std::move(peer.sends.front()), failure, {}});
    moved = true;
  }
  for (int taken = 0; taken < most_messages_in_a_row; ++taken, moved = true) {
    if (peer.incoming) {
      if (!peer.incoming->request.done()) break;
      finish_incoming(peer);
    } else {
      // A rank that is closing takes all that comes, or two that are would wait for each other.
      const bool is_wanted = peer.receives > 0 || receives_from_any_ > 0 || is_closed_;
      if (!is_wanted || !has_envelope(rank) || !open_envelope(rank)) break;
    }
  }
  if (peer.sends.empty() && peer.receives == 0 && !peer.incoming) {
    active_.erase(rank);
  } else if (peer.incoming) {
    active_.insert(rank);
  }
  return moved;
}

bool TagMatcher::has_envelope(int rank) {
  MessagePeer& peer = peers_[rank];
  if (failure_ || peer.end) return false;
  if (peer.held) return true;
  try {
    return comm_.has_message(rank);
  } catch (const Error& error) {
    peer.end = error;
    peer.has_failed = true;
    next_inspection_ = {};
    return false;
  }
}

/// Whether a message of `bytes` may be taken now. What a receive needs may lie behind unexpected
/// messages, so the limit gives way to a thread that waits, and slowly to a standstill.
bool TagMatcher::has_room(MessagePeer& peer, Key key, std::size_t bytes) {
  if (receives_.contains(key) || receives_.contains({key.first, MessageWork::any_source}) ||
      is_closed_ || waiters_for_receives_ > 0 || !deadlines_.empty())
    return true;
  if (time_ - peer.held_since >= Seconds{1}) {
    peer.held_since = time_;
    peer.extra_bytes += std::max(bytes, most_unexpected_bytes);
  }
  return peer.unexpected_bytes + bytes <= most_unexpected_bytes + peer.extra_bytes;
}

/// False if its data must wait.
bool TagMatcher::open_envelope(int rank) {
  MessagePeer& peer = peers_[rank];
  std::optional<IncomingMessage>& incoming = peer.incoming;
  try {
    if (!peer.held) {
      comm_.recv(peer.held.emplace(), rank);
      peer.held_since = time_;
    }
    const auto [tag, count, type] = *peer.held;
    const Buffer sent{nullptr, static_cast<std::size_t>(count), static_cast<DataType>(type)};
    if (!has_room(peer, {tag, rank}, sent.bytes())) return false;
    peer.held.reset();
    incoming = IncomingMessage{rank, tag, sent, {}, take_receive(tag, rank), nullptr};
    if (incoming->work) {
      // If the sizes differ, Allfold says so, on both ranks.
      incoming->buffer = incoming->work->buffer_;
      incoming->work->source_ = rank;
    } else {
      incoming->memory = std::make_unique_for_overwrite<std::byte[]>(sent.bytes());
      incoming->buffer.data = incoming->memory.get();
    }
    if (sent.bytes() <= longest_short_message && comm_.has_message(rank)) {
      comm_.recv(incoming->buffer, rank);
      return true;
    }
    incoming->request = allfold::async([&] { comm_.recv(incoming->buffer, rank); });
    if (incoming->work) incoming->work->request_ = incoming->request;
  } catch (...) {
    // The data of an open envelope must not pass for the next envelope.
    fail(std::current_exception());
    if (incoming && incoming->work)
      finished_messages_.push_back({std::move(incoming->work), failure_, {}});
    incoming.reset();
  }
  return true;
}

void TagMatcher::finish_incoming(MessagePeer& peer) {
  IncomingMessage incoming = *std::exchange(peer.incoming, std::nullopt);
  const std::exception_ptr failure = failure_of(incoming.request);
  if (failure) fail(failure);
  if (incoming.work) return finished_messages_.push_back({std::move(incoming.work), failure, {}});
  if (failure || is_closed_) return;
  if (MessagePtr work = take_receive(incoming.tag, incoming.source))
    return finished_messages_.push_back({std::move(work), nullptr, std::move(incoming)});
  const Key key{incoming.tag, incoming.source};
  peer.unexpected_bytes += cost_of(incoming.buffer.bytes());
  unexpected_.emplace(key, std::move(incoming));
}

std::exception_ptr TagMatcher::failure_of(const Request& request) const {
  try {
    request.wait();
    return nullptr;
  } catch (const Error&) {
    return failure_ ? failure_ : std::current_exception();
  }
}

void TagMatcher::end_finished_messages(Lock& lock) {
  std::vector<FinishedMessage> finished = std::exchange(finished_messages_, {});
  lock.unlock();
  for (auto& [work, failure, unexpected] : finished) {
    try {
      if (unexpected) {
        const Buffer& from = unexpected->buffer;
        const Buffer& to = work->buffer_;
        work->source_ = unexpected->source;
        if (from.count != to.count || from.type != to.type) {
          throw MismatchError(c10::str("rank ", unexpected->source, " sent ", describe(from),
                                       " with tag ", unexpected->tag, ", but rank ", rank_,
                                       " receives ", describe(to)));
        }
        if (to.count > 0) std::memcpy(to.data, from.data, to.bytes());
      }
      if (!failure) work->staging().copy_out();
    } catch (...) {
      failure = std::current_exception();
    }
    work->record.set_source(work->source_);
    work->end(failure);
  }
  stop_if_exited();
}

void TagMatcher::fail_receives(const std::exception_ptr& failure, std::optional<int> source) {
  for (auto receive = receives_.begin(); receive != receives_.end();) {
    const int from = receive->first.second;
    if (source && from != *source) {
      ++receive;
      continue;
    }
    --(from == MessageWork::any_source ? receives_from_any_ : peers_[from].receives);
    finished_messages_.push_back({std::move(receive->second), failure, {}});
    receive = receives_.erase(receive);
  }
}

void TagMatcher::fail(const std::exception_ptr& failure) {
  if (!failure_) failure_ = failure;
  comm_.abort();
  fail_receives(failure_);
}

bool TagMatcher::is_moving_data() const {
  return std::ranges::any_of(
      active_, [&](int rank) { return !peers_[rank].sends.empty() || peers_[rank].incoming; });
}

}  // namespace allfold::pytorch
