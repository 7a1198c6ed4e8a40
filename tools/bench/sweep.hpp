// One rank's part in a whole run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bench/library_threads.hpp"
#include "bench/rotation.hpp"
#include "bench/timed_library.hpp"
#include "bench/timer.hpp"

namespace allfold::bench {

class Sweep {
 public:
  /// Sets up the libraries and their buffers.
  Sweep(const BenchSettings& settings, ControlComm& control, GlooCallback gloo);

  /// Rank 0 prints a record for the set-up and one for each measurement. Returns how many
  /// elements Allfold got wrong.
  std::size_t run();

 private:
  struct LibraryRun {
    std::unique_ptr<TimedLibrary> library;
    /// The same for both, unless each allocates its own.
    std::shared_ptr<BufferArena> arena{};
    std::shared_ptr<void> registration{};
    std::optional<RoundingCheck> rounding{};
  };

  [[nodiscard]] bool has_peer() const { return context_.settings.peer != PeerKind::none; }
  /// Leaves out the LL protocols on a time-sliced GPU, and ll128 where it is refused.
  void add_rival(Choice forced);
  void provide_buffers();
  [[nodiscard]] JsonObject describe_set_up() const;
  JsonObject measure(const Work& work, const PatternTable& patterns);
  /// Follows whatever a library does, so that its threads take no core from the next one.
  void wait_until_idle(std::size_t library);
  void add_cpu_time(JsonObject& record, std::size_t library, CallTimer& timer);
  JsonObject report(std::size_t library, const Work& work, CallTimer& timer);
  std::optional<double> time_floor(Work work, const PatternTable& patterns);

  std::vector<Series> plan_;
  /// Only across hosts, where libraries have threads that move data.
  std::optional<LibraryThreads> threads_;
  bool has_warned_of_threads_ = false;
  std::unique_ptr<DeviceRuntime> runtime_;
  RankContext context_;
  LibraryRun floor_;
  /// The first is Allfold's; then come the peer or the rivals.
  std::vector<LibraryRun> runs_;
  /// The forced choices of the runs after the first.
  std::vector<std::string> rivals_;
  std::size_t wrong_ = 0;
};

}  // namespace allfold::bench
