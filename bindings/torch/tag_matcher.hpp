// Messages between CPU ranks, with tags and receives from any source.
//
// Allfold matches a peer's sends in order. So each message is an envelope followed by its data. A
// rank takes a peer's envelopes while it has a receive that one might match, and sets aside the
// unexpected messages, which match none. It asks only for an envelope that has come, so a receive
// that is still unmatched holds nothing of the communicator, and can fail or be given up alone.
#pragma once

#include <array>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "allfold/group.hpp"
#include "work.hpp"

namespace allfold::pytorch {

class TagMatcher;

/// A program's tags are `int`s. The back end's own lie beyond those.
using Tag = std::int64_t;
/// Tag, count and type.
using Envelope = std::array<std::int64_t, 3>;

class MessageWork final : public CpuWork {
 public:
  static constexpr int any_source = -1;

  /// The operation is a send or a receive of one tensor.
  MessageWork(int rank, const TorchOperation& operation, int peer, Tag tag);

  int sourceRank() const override { return source_; }

 private:
  friend class TagMatcher;

  void block(Milliseconds limit) override;
  void poll() override;
  std::shared_ptr<Reservation> expect_callbacks() override;

  const bool is_send_;
  const int peer_;
  const Tag tag_;
  Buffer buffer_;
  Envelope envelope_{};
  /// Orders receives that could take the same message.
  std::uint64_t number_ = 0;
  std::atomic<int> source_{-1};
  /// Once its data is on the way.
  std::optional<Request> request_;
  std::weak_ptr<TagMatcher> matcher_;
};

using MessagePtr = c10::intrusive_ptr<MessageWork>;

class TagMatcher : public std::enable_shared_from_this<TagMatcher> {
 public:
  /// The communicator is its own, so a blocking collective never holds a message up.
  TagMatcher(Communicator comm, Milliseconds timeout);
  TagMatcher(const TagMatcher&) = delete;
  TagMatcher& operator=(const TagMatcher&) = delete;
  ~TagMatcher();

  void start(const MessagePtr& work);
  /// Starts a message of the back end's own.
  MessagePtr start_own(c10d::OpType type, const at::Tensor& tensor, int peer, Tag tag);
  /// Throws if the arguments of `calls` would be refused, and runs none of them. It serves the
  /// group's collectives, whose own communicator may be in a call.
  void check_arguments(const Calls& calls);
  /// Gives up the receives that nothing has matched, and takes no more messages.
  void close();
  /// After that, frees everything. Sends that are not over in a moment carry on in the background,
  /// since their receives may never come.
  void destroy();

  [[nodiscard]] std::optional<Error> error();
  /// Whether any message has not been the back end's own.
  [[nodiscard]] bool has_served_program() const { return has_served_program_; }
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }
  /// Only for the calls that suit any thread.
  Communicator& communicator() { return comm_; }

 private:
  friend class MessageWork;
  using Lock = std::unique_lock<std::mutex>;
  /// Tag and source.
  using Key = std::pair<Tag, int>;

  struct IncomingMessage {
    int source;
    Tag tag;
    Buffer buffer;
    Request request;
    /// Its receive, or else memory of its own.
    MessagePtr work;
    std::unique_ptr<std::byte[]> memory;
  };

  struct MessagePeer {
    std::list<MessagePtr> sends;
    /// The receives that name it, and are not matched yet.
    std::size_t receives = 0;
    /// An envelope whose data has not been asked for yet.
    std::optional<Envelope> held;
    Seconds held_since{};
    /// Of its unexpected messages, and how many more than usual are allowed.
    std::size_t unexpected_bytes = 0;
    std::size_t extra_bytes = 0;
    std::optional<IncomingMessage> incoming;
    /// Why it can send no more.
    std::optional<Error> end;
    bool has_failed = false;
  };

  /// A message that is over, and ends once the lock is released.
  struct FinishedMessage {
    MessagePtr work;
    std::exception_ptr failure;
    std::optional<IncomingMessage> unexpected;
  };

  struct MessageDeadline {
    c10::weak_intrusive_ptr<MessageWork> work;
    Seconds since;
  };

  // All of these need the lock.
  void start_send(const MessagePtr& work);
  void start_receive(const MessagePtr& work);
  MessagePtr take_receive(Tag tag, int source);
  bool advance(int rank);
  bool has_envelope(int rank);
  bool open_envelope(int rank);
  bool has_room(MessagePeer& peer, Key key, std::size_t bytes);
  void finish_incoming(MessagePeer& peer);
  void inspect();
  void free_communicator();
  void fail_receives(const std::exception_ptr& failure, std::optional<int> source = {});
  void fail(const std::exception_ptr& failure);
  void time_out(const MessageWork& work);
  [[nodiscard]] std::exception_ptr failure_of(const Request& request) const;
  [[nodiscard]] bool is_moving_data() const;
  /// These two unlock.
  void end_finished_messages(Lock& lock);
  void request_thread(Lock& lock);

  /// Moves every message on, and says whether any moved.
  bool progress();
  void wait(MessageWork& work, Milliseconds limit);
  void serve();

  const int rank_;
  std::atomic<Milliseconds> timeout_;
  std::mutex mutex_;
  std::vector<MessagePeer> peers_;
  /// The peers with a message that is not over.
  std::set<int> active_;
  std::multimap<Key, MessagePtr> receives_;
  std::multimap<Key, IncomingMessage> unexpected_;
  std::size_t receives_from_any_ = 0;
  std::uint64_t receives_made_ = 0;
  /// Where the next search for a message from any source begins, so that none starves.
  int first_source_ = 0;
  std::vector<FinishedMessage> finished_messages_;
  /// Of the messages whose futures the program has taken, oldest first.
  std::list<MessageDeadline> deadlines_;
  /// A clock that stands still while the process is stopped.
  Seconds time_{};
  Clock::time_point last_progress_ = Clock::now();
  Seconds next_inspection_{};
  std::atomic<int> waiters_{0};
  std::atomic<int> waiters_for_receives_{0};
  std::atomic<bool> has_served_program_{false};
  bool has_thread_ = false;
  bool is_closed_ = false;
  bool is_destroyed_when_done_ = false;
  std::exception_ptr failure_;
  /// Last, so that its calls end before their buffers do.
  Communicator comm_;
};

}  // namespace allfold::pytorch
