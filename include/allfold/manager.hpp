// Collectives that are matched by a key, and so need no order. docs/keyed.md is their manual.
#pragma once

#include <functional>
#include <future>
#include <optional>
#include <string>
#include <string_view>

#include "allfold/buffer.hpp"
#include "allfold/error.hpp"
#include "allfold/export.hpp"
#include "allfold/options.hpp"
#include "allfold/reduce_op.hpp"
#include "allfold/types.hpp"
#include "allfold/unique_id.hpp"

namespace allfold {

namespace keyed {
class Dispatcher;
}

/// One node's end of collectives whose participants come one at a time, from any thread, in any
/// order. No member waits for another participant, and all suit any thread.
///
/// Each collective has two forms. One takes a callback. The other returns a future of the
/// participant's rank, which throws the failure. Buffers are as in `Communicator`, and belong to
/// the manager until the participant is done.
class ALLFOLD_API Manager {
 public:
  /// What the participants of one collective have in common.
  struct Collective {
    /// Up to 4,096 bytes.
    std::string key;
    /// The participants on all nodes together.
    int size = 0;
    /// Those that come to this manager. Default: all.
    std::optional<int> local_size{};
    /// Needed if other nodes take part. It stands for one placement of ranks on nodes and devices.
    std::optional<UniqueId> communicator_key{};
    /// The rank that `reduce` delivers to. A broadcast's participants may name its source here.
    std::optional<int> root{};
    /// Holds this node's part back until `signal_ready(key)`.
    bool wait_for_ready = false;
  };

  struct Participant {
    ConstBuffer input{};
    Buffer output{};
    /// Among all nodes' participants. On one node it may be left to the manager.
    std::optional<int> rank{};
    /// Default: the manager's.
    std::optional<Device> device{};
    /// The collective runs after the work that is on this stream now. Later work does not wait.
    Stream stream{};
  };

  struct Outcome {
    /// The participant's own; -1 if it failed before the manager gave it one.
    int rank = -1;
    /// Nothing if the output is complete, on a GPU too.
    std::optional<Error> error{};
  };

  /// Runs once, on a thread of the manager that holds no lock. It may submit more, but must not
  /// wait for that, and other collectives wait while it runs. What it throws is dropped.
  using Callback = std::function<void(const Outcome&)>;

  /// The options serve every communicator that it makes. `timeout` also limits how long a key
  /// waits for its participants.
  explicit Manager(const Options& options = {});
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  /// Fails what is pending, and waits for the callbacks, unless it is called from one.
  ~Manager();

  /// Make it on one node, and hand it to the others by any means. It is a unique id, so
  /// `UniqueId::generate_local` serves too where all nodes are on one host.
  static UniqueId generate_communicator_key() { return UniqueId::generate(); }

  void all_reduce(const Collective& collective, const Participant& participant, const ReduceOp& op,
                  Callback on_done);
  std::future<int> all_reduce(const Collective& collective, const Participant& participant,
                              const ReduceOp& op);

  /// Only `collective.root` needs an output.
  void reduce(const Collective& collective, const Participant& participant, const ReduceOp& op,
              Callback on_done);
  std::future<int> reduce(const Collective& collective, const Participant& participant,
                          const ReduceOp& op);

  void reduce_scatter(const Collective& collective, const Participant& participant,
                      const ReduceOp& op, Callback on_done);
  std::future<int> reduce_scatter(const Collective& collective, const Participant& participant,
                                  const ReduceOp& op);

  void all_gather(const Collective& collective, const Participant& participant, Callback on_done);
  std::future<int> all_gather(const Collective& collective, const Participant& participant);

  void all_to_all(const Collective& collective, const Participant& participant, Callback on_done);
  std::future<int> all_to_all(const Collective& collective, const Participant& participant);

  /// A broadcast's one sender. Its output may be its input, another buffer, or left out.
  void broadcast_send(const Collective& collective, const Participant& participant,
                      Callback on_done);
  std::future<int> broadcast_send(const Collective& collective, const Participant& participant);

  /// Each of its other participants, whose input is ignored.
  void broadcast_recv(const Collective& collective, const Participant& participant,
                      Callback on_done);
  std::future<int> broadcast_recv(const Collective& collective, const Participant& participant);

  /// Releases one collective that has `wait_for_ready`. It may come before the participants.
  void signal_ready(std::string_view key);

  /// Fails every pending and later participant with AbortedError. It does not wait for that.
  void abort();

 private:
  /// Owned. Callbacks may submit while it is being destroyed, so no smart pointer holds it.
  keyed::Dispatcher* const dispatcher_;
};

}  // namespace allfold
