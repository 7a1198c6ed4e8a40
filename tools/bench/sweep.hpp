// One rank's part in a whole run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bench/contender.hpp"
#include "bench/rotation.hpp"
#include "bench/survey.hpp"
#include "bench/timer.hpp"

namespace allfold::bench {

class Sweep {
 public:
  /// Sets up the contenders and their buffers.
  Sweep(const Settings& settings, Team& team, GlooCallback gloo);

  /// Rank 0 prints a record for the set-up and one for each measurement. Returns how many
  /// elements Allfold got wrong.
  std::size_t run();

 private:
  struct Entrant {
    std::unique_ptr<Contender> contender;
    /// The same for both, unless each allocates its own.
    std::shared_ptr<Arena> arena{};
    std::shared_ptr<void> registration{};
    std::optional<Survey> survey{};
  };

  [[nodiscard]] bool has_peer() const { return context_.settings.peer != PeerKind::none; }
  /// Leaves out packets where processes take turns on a GPU, and ll128 where it is refused.
  void add_rival(Choice forced);
  void provide_buffers();
  [[nodiscard]] JsonObject describe_set_up() const;
  JsonObject measure(const Work& work, const PatternTable& patterns);
  JsonObject report(Entrant& entrant, const Work& work, const Timer& timer);
  std::optional<double> time_floor(Work work, const PatternTable& patterns);

  std::vector<Series> plan_;
  std::unique_ptr<Engine> engine_;
  Context context_;
  std::unique_ptr<Contender> floor_;
  /// The first entrant is Allfold; then come the peer or the rivals.
  std::vector<Entrant> entrants_;
  /// The forced choices of the entrants after the first.
  std::vector<std::string> rivals_;
  std::size_t wrong_ = 0;
};

}  // namespace allfold::bench
