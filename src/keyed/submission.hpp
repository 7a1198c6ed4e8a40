// A participant, from its submission to its callback, and the use of a key that it is part of.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/group.hpp"
#include "allfold/manager.hpp"
#include "keyed/budget.hpp"
#include "keyed/gpu.hpp"
#include "keyed/request.hpp"
#include "keyed/slab.hpp"
#include "keyed/threads.hpp"

namespace allfold::keyed {

/// What the participants on one node must agree on, beyond their requests.
struct LocalConfig {
  int size = 0;
  bool wait_for_ready = false;
  std::shared_ptr<const UniqueId> communicator_key;
};

/// Made ahead, for when there is no memory left to make one. Copies share its text.
const ResourceError& spare_error();

/// Has the library check the arguments of `calls`, which it does at once in a group, and runs none.
template <class Calls>
void check_only(Calls&& calls) {
  detail::queue_calls(std::forward<Calls>(calls));
  group_discard();
}

struct KeyedSubmission : OnSlab {
  /// A ready signal.
  explicit KeyedSubmission(std::string_view signalled_key) : key(signalled_key), is_signal(true) {}
  /// A participant, on its caller's thread. What is wrong with it ends up in `refusal`.
  KeyedSubmission(KeyedKind kind, bool sends, const Manager::Collective& collective,
                  const Manager::Participant& participant, const ReduceOp& reduction,
                  Device default_device, Manager::Callback&& callback);
  KeyedSubmission(const KeyedSubmission&) = delete;
  KeyedSubmission& operator=(const KeyedSubmission&) = delete;
  /// One that an exception drops still gets its callback.
  ~KeyedSubmission();

  /// Runs the callback, unless it has run, with the fault or null.
  void finish(const Fault* fault) noexcept;

  /// Whether its buffers suit its collective. It needs its rank, and the root.
  [[nodiscard]] std::optional<Fault> check_buffers();
  /// Whether `comm`, a communicator on its device, would take its memory and its operator.
  [[nodiscard]] std::optional<Fault> check_against(Communicator& comm) const;

  KeyedSubmission* next = nullptr;
  std::string key;
  CollectiveRequest request;
  LocalConfig local;
  std::unique_ptr<Fault> refusal;
  int rank = unranked;
  /// Whether it leaves its rank to the manager.
  bool is_anonymous = false;
  Device device = Device::cpu();
  bool is_signal = false;
  ConstBuffer input;
  Buffer output;
  ReduceOp op;
  StreamMark mark;
  Manager::Callback on_done;

 private:
  [[nodiscard]] std::optional<Fault> read(const Manager::Collective& collective, bool is_ranked);
  [[nodiscard]] Fault refuse(const std::string& text, ErrorKind kind) const;
  template <class... Parts>
  [[nodiscard, gnu::cold]] Fault invalid(const Parts&... parts) const {
    return refuse(concat(parts...), ErrorKind::invalid_argument);
  }
};

using SubmissionPtr = std::unique_ptr<KeyedSubmission>;

/// Where a communicator's ranks on this node are.
struct NodeLayout {
  int size = 0;
  /// Ascending.
  std::vector<int> ranks;
  std::vector<Device> devices;
};

/// One use of a key, as far as this node's participants go.
struct KeyUse : OnSlab {
  [[nodiscard]] bool spans_nodes() const {
    return local.communicator_key && local.size < request.size;
  }
  [[nodiscard]] std::vector<int> ranks() const;
  /// These two need the submissions in order.
  [[nodiscard]] NodeLayout layout() const;
  [[nodiscard]] bool has_layout(const NodeLayout& layout) const;

  std::string key;
  CollectiveRequest request;
  LocalConfig local;
  /// In the order of their ranks, once all have come.
  std::vector<SubmissionPtr, SlabAllocator<SubmissionPtr>> submissions;
  /// Bit r % 64 of each rank r that has come.
  std::uint64_t rank_bits = 0;
  bool signalled = false;
  Clock::time_point deadline;

  /// Identifies it in the messages between this node and the coordinator.
  std::uint64_t ticket = 0;
  /// How many submissions the coordinator has been told of.
  std::optional<std::size_t> reported;
  /// Whether the coordinator has been asked to time it out.
  bool overdue = false;
  std::optional<Fault> fault;
  /// Held while it has failed and waits for the nodes to connect.
  Budget::Charge charge{};
};

using UsePtr = std::unique_ptr<KeyUse>;
using UseBatch = std::vector<UsePtr>;

/// For a loop that is at `uses[index]`: fetches what it will need, one link of the chain at a time.
void look_ahead(std::span<const UsePtr> uses, std::size_t index);

}  // namespace allfold::keyed
