// One rank's end of a library that is being timed.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "bench/control.hpp"
#include "bench/entry.hpp"
#include "bench/runtime.hpp"
#include "bench/settings.hpp"
#include "bench/work.hpp"
#include "util/json.hpp"

namespace allfold::bench {

/// What all parts of the benchmark share on one rank.
struct RankContext {
  const BenchSettings& settings;
  ControlComm& control;
  DeviceRuntime& runtime;
};

/// The microseconds that the slowest rank takes over `set_up`, which all start together.
template <class SetUp>
double time_set_up(ControlComm& control, const SetUp& set_up) {
  control.barrier();
  const auto start = std::chrono::steady_clock::now();
  set_up();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return control.max(time.count());
}

/// Refuses a run in which a library does not see the hosts that the report will name. `host` is
/// any number that just the ranks of this rank's host have, as the library sees them.
inline void check_hosts(const RankContext& context, const std::string& library, int host) {
  const std::vector<int>& named = context.settings.hosts;
  if (named.empty()) return;
  const std::vector<int> seen = context.control.all_gather<int>({host});
  const auto first_on_host = [](const std::vector<int>& hosts, std::size_t rank) {
    return std::ranges::find(hosts, hosts[rank]) - hosts.begin();
  };
  for (std::size_t rank = 0; rank < seen.size(); ++rank) {
    if (first_on_host(seen, rank) != first_on_host(named, rank))
      throw Refusal(library + " does not see the same hosts as the benchmark");
  }
}

/// Every rank makes the same calls on it in the same order.
class TimedLibrary {
 public:
  explicit TimedLibrary(const RankContext& context)
      : context_(context), rank_(context.control.rank()) {}
  TimedLibrary(const TimedLibrary&) = delete;
  TimedLibrary& operator=(const TimedLibrary&) = delete;
  virtual ~TimedLibrary() = default;

  /// A literal.
  [[nodiscard]] virtual const char* label() const = 0;
  /// Which build it is, and how it was configured.
  [[nodiscard]] virtual JsonObject identity() const { return {}; }
  /// Adds what it knows of how the latest call ran.
  virtual void explain(JsonObject& /*record*/) const {}

  /// Memory of the kind that suits it best.
  virtual Memory allocate(std::size_t bytes) { return context_.runtime.allocate(bytes); }
  /// Tells it of a buffer that will be used often, until the result is dropped.
  virtual std::shared_ptr<void> register_buffer(const Memory& /*memory*/, std::size_t /*bytes*/) {
    return {};
  }

  /// Says what `call` is to do. False if the library cannot do that.
  bool select(const Work& work) {
    work_ = work;
    return prepare();
  }
  /// The timed part. In place, the buffers overlap as NCCL's do.
  virtual void call(const std::byte* send, std::byte* recv) = 0;
  /// Waits until every rank's calls are over, in a way that does not hinder those that are not.
  virtual void settle() { context_.control.barrier(); }

 protected:
  virtual bool prepare() = 0;

  /// Calls `receive(buffer, from)`, then `transmit(buffer, to)`, for this rank's messages.
  template <class Transmit, class Receive>
  void for_each_message(const std::byte* send, std::byte* recv, Transmit transmit,
                        Receive receive) const {
    const std::size_t bytes = work_.piece_bytes();
    for (std::size_t piece = 0; const RankPair& pair : work_.pairs) {
      if (pair.to == rank_) receive(recv + bytes * piece++, pair.from);
    }
    for (std::size_t piece = 0; const RankPair& pair : work_.pairs) {
      if (pair.from == rank_) transmit(send + bytes * piece++, pair.to);
    }
  }

  RankContext context_;
  int rank_;
  Work work_;
};

std::unique_ptr<TimedLibrary> make_allfold(const RankContext& context, Choice forced);
std::unique_ptr<TimedLibrary> make_mpi(const RankContext& context);
std::unique_ptr<TimedLibrary> make_nccl(const RankContext& context);
std::unique_ptr<TimedLibrary> make_gloo(const RankContext& context, GlooCallback callback);
/// Reads and writes as many bytes as the call does, in a local copy. It gives no result.
std::unique_ptr<TimedLibrary> make_floor(const RankContext& context);
/// The same for the cores of one host, with the copies between them and a flag from each sender.
/// It runs only on what its `allocate` gives, which is null if the ranks cannot share memory.
std::unique_ptr<TimedLibrary> make_cpu_floor(const RankContext& context);

/// Sets the variables that NCCL needs, unless the user has. Call it before any thread starts.
void prepare_nccl_environment(const BenchSettings& settings, int ranks);

}  // namespace allfold::bench
