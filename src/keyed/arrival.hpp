// A participant, from its submission to its callback, and the use of a key that it is part of.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/manager.hpp"
#include "keyed/budget.hpp"
#include "keyed/claim.hpp"
#include "keyed/gpu.hpp"
#include "keyed/slab.hpp"
#include "keyed/threads.hpp"

namespace allfold::keyed {

/// What the participants on one node must agree on, beyond their claims.
struct LocalTerms {
  int size = 0;
  bool wait_for_ready = false;
  std::shared_ptr<const UniqueId> communicator_key;
};

/// Made ahead, for when there is no memory left to make one. Copies share its text.
const ResourceError& spare_error();

struct Arrival : OnSlab {
  /// A ready signal.
  explicit Arrival(std::string_view signalled_key) : key(signalled_key), is_signal(true) {}
  /// A participant, on its caller's thread. What is wrong with it ends up in `refusal`.
  Arrival(Kind kind, bool sends, const Manager::Collective& collective,
          const Manager::Participant& participant, const ReduceOp& reduction, Device default_device,
          Manager::Callback&& callback);
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  /// One that an exception drops still gets its callback.
  ~Arrival();

  /// Runs the callback, unless it has run, with the fault or null.
  void finish(const Fault* fault) noexcept;

  /// Whether its buffers suit its collective. It needs its rank, and the root.
  [[nodiscard]] std::optional<Fault> check_buffers();
  /// Whether `comm`, a communicator on its device, would take its memory and its operator.
  [[nodiscard]] std::optional<Fault> check_against(Communicator& comm) const;

  Arrival* next = nullptr;
  std::string key;
  Claim claim;
  LocalTerms local;
  std::unique_ptr<Fault> refusal;
  int rank = unranked;
  /// Whether it leaves its rank to the manager.
  bool is_anonymous = false;
  Device device = Device::cpu();
  bool is_signal = false;
  ConstBuffer input;
  Buffer output;
  ReduceOp op;
  Mark mark;
  Manager::Callback on_done;

 private:
  [[nodiscard]] std::optional<Fault> read(const Manager::Collective& collective, bool is_ranked);
  [[nodiscard]] Fault refuse(const std::string& text, ErrorKind kind) const;
  template <class... Parts>
  [[nodiscard]] Fault invalid(const Parts&... parts) const {
    return refuse(words(parts...), ErrorKind::invalid_argument);
  }
};

using ArrivalPtr = std::unique_ptr<Arrival>;

/// Where a communicator's ranks on this node are.
struct Seats {
  int size = 0;
  /// Ascending.
  std::vector<int> ranks;
  std::vector<Device> devices;
};

/// One use of a key, as far as this node's participants go.
struct Use : OnSlab {
  [[nodiscard]] bool spans_nodes() const {
    return local.communicator_key && local.size < claim.size;
  }
  [[nodiscard]] std::vector<int> ranks() const;
  /// These two need the arrivals in order.
  [[nodiscard]] Seats seats() const;
  [[nodiscard]] bool sits_in(const Seats& seats) const;

  std::string key;
  Claim claim;
  LocalTerms local;
  /// In the order of their ranks, once all have come.
  std::vector<ArrivalPtr, SlabAllocator<ArrivalPtr>> arrivals;
  /// Bit r % 64 of each rank r that has come.
  std::uint64_t rank_bits = 0;
  bool signalled = false;
  Clock::time_point deadline;

  /// Its name between this node and the arbiter.
  std::uint64_t ticket = 0;
  /// How many arrivals the arbiter has been told of.
  std::optional<std::size_t> reported;
  /// Whether the arbiter has been asked to time it out.
  bool overdue = false;
  std::optional<Fault> fault;
  /// While it has failed, and waits for the nodes to meet.
  Budget::Charge charge{};
};

using UsePtr = std::unique_ptr<Use>;
using Batch = std::vector<UsePtr>;

/// For a loop that is at `uses[index]`: fetches what it will need, one link of the chain at a time.
void look_ahead(std::span<const UsePtr> uses, std::size_t index);

}  // namespace allfold::keyed
