// One rank's end of a library that is being timed.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "bench/engine.hpp"
#include "bench/entry.hpp"
#include "bench/settings.hpp"
#include "bench/team.hpp"
#include "bench/work.hpp"
#include "util/json.hpp"

namespace allfold::bench {

/// What everything on one rank works with.
struct Context {
  const Settings& settings;
  Team& team;
  Engine& engine;
};

/// The microseconds that the slowest rank takes over `set_up`, which all start together.
template <class SetUp>
double time_set_up(Team& team, const SetUp& set_up) {
  team.meet();
  const auto start = std::chrono::steady_clock::now();
  set_up();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return team.max(time.count());
}

/// Every rank makes the same calls on it in the same order.
class Contender {
 public:
  explicit Contender(const Context& context) : context_(context), rank_(context.team.rank()) {}
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  /// A literal.
  [[nodiscard]] virtual const char* label() const = 0;
  /// Which build it is, and how it was configured.
  [[nodiscard]] virtual JsonObject identity() const { return {}; }
  /// Adds what it knows of how the latest call ran.
  virtual void explain(JsonObject& /*record*/) const {}

  /// Memory of the kind that suits it best.
  virtual Memory allocate(std::size_t bytes) { return context_.engine.allocate(bytes); }
  /// Tells it of a buffer that will be used often, until the result is dropped.
  virtual std::shared_ptr<void> enrol(const Memory& /*memory*/, std::size_t /*bytes*/) {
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
  virtual void settle() { context_.team.meet(); }

 protected:
  virtual bool prepare() = 0;

  /// Calls `receive(buffer, from)`, then `transmit(buffer, to)`, for this rank's messages.
  template <class Transmit, class Receive>
  void for_each_message(const std::byte* send, std::byte* recv, Transmit transmit,
                        Receive receive) const {
    const std::size_t bytes = work_.piece_bytes();
    for (std::size_t piece = 0; const Pair& pair : work_.pairs) {
      if (pair.to == rank_) receive(recv + bytes * piece++, pair.from);
    }
    for (std::size_t piece = 0; const Pair& pair : work_.pairs) {
      if (pair.from == rank_) transmit(send + bytes * piece++, pair.to);
    }
  }

  Context context_;
  int rank_;
  Work work_;
};

std::unique_ptr<Contender> make_allfold(const Context& context, Choice forced);
std::unique_ptr<Contender> make_mpi(const Context& context);
std::unique_ptr<Contender> make_nccl(const Context& context);
std::unique_ptr<Contender> make_gloo(const Context& context, GlooCallback callback);
/// Reads and writes as many bytes as the call does, in a local copy. It gives no result.
std::unique_ptr<Contender> make_floor(const Context& context);

/// Sets the variables that NCCL needs, unless the user has. Call it before any thread starts.
void prepare_nccl_environment(const Settings& settings, int ranks);

}  // namespace allfold::bench
