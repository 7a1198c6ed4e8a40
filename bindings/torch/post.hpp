// Messages between CPU ranks, with tags and receives from any source.
//
// Allfold matches a peer's sends in order. So each message is an envelope followed by its data. A
// rank opens a peer's envelopes while it has a receive that one might match, and sets aside the
// messages that match none.
#pragma once

#include <array>
#include <condition_variable>
#include <list>
#include <memory>
#include <vector>

#include "work.hpp"

namespace allfold::pytorch {

class Post : public std::enable_shared_from_this<Post> {
 public:
  static constexpr int any_source = -1;

  /// Collective. Its communicator is its own, so a blocking collective never holds a message up.
  explicit Post(const Seat& seat);

  WorkPtr send(const at::Tensor& tensor, int peer, int tag);
  WorkPtr receive(const at::Tensor& tensor, int source, int tag);
  /// Finishes the sends and gives up the receives that nothing has matched.
  void close();

  /// Only for the calls that suit any thread.
  Communicator& communicator() { return comm_; }

 private:
  using Clock = std::chrono::steady_clock;
  /// Tag, count and type.
  using Envelope = std::array<std::int64_t, 3>;

  struct Receive {
    [[nodiscard]] bool takes(int from, int with) const {
      return tag == with && (source == from || source == any_source);
    }

    c10::intrusive_ptr<HostWork> work;
    Buffer buffer;
    int source;
    int tag;
    Clock::time_point since;
  };

  /// A message that came before its receive.
  struct Letter {
    int source;
    int tag;
    at::Tensor memory;
    Buffer buffer;
    Request arrival;
  };

  struct Peer {
    Envelope envelope{};
    /// From asking for an envelope until the end of its data.
    bool busy = false;
  };

  template <class Step>
  void or_fail_receives(const Step& step);
  void fail_receives(const std::exception_ptr& failure);
  /// With the lock.
  bool has_envelope(int peer);
  void listen(int peer);
  void open_envelope(int peer);
  void deliver(const Letter& letter, const Receive& receive) const;
  void watch();
  [[nodiscard]] bool has_receive_from(int source) const;

  const int rank_;
  Communicator comm_;
  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Peer> peers_;
  std::list<Receive> receives_;
  std::list<Letter> letters_;
  /// Why a source is lost to receives from any.
  std::optional<Error> first_loss_;
  bool watching_ = false;
  bool closed_ = false;
};

}  // namespace allfold::pytorch
