#include "comm/agreement.hpp"

#include <algorithm>

#include "util/text.hpp"

namespace allfold::comm {
namespace {

struct AgreedConfiguration {
  std::uint64_t first_epoch;
  std::uint8_t on_gpu;
  std::uint8_t checks_finite;
  std::uint16_t relaxed;
  std::uint16_t algorithm;
  std::uint16_t protocol;
  Thresholds thresholds;

  [[nodiscard]] std::vector<std::string> to_strings() const {
    std::vector<std::string> items{on_gpu != 0 ? "device cuda" : "device cpu",
                                   relaxed != 0 ? "relaxed mode" : "exact mode",
                                   checks_finite != 0 ? "check_finite on" : "check_finite off",
                                   concat("algorithm ", static_cast<Algorithm>(algorithm)),
                                   concat("protocol ", static_cast<Protocol>(protocol)),
                                   concat("ALLFOLD_FIRST_EPOCH=", first_epoch)};
    for (const std::string& line : thresholds.to_strings())
      items.push_back(concat(line, " (ALLFOLD_TUNING)"));
    return items;
  }
  bool operator==(const AgreedConfiguration&) const = default;
};

void log_thresholds(const Settings& settings, int size) {
  std::string moved;
  for (const std::string& line : settings.thresholds.to_strings()) {
    if (!line.ends_with("default")) moved += concat(moved.empty() ? "" : ", ", line);
  }
  log_once(LogLevel::info, concat(settings.tuning_path, " gives ", size, " ranks ",
                                  moved.empty() ? "no threshold" : moved));
}

}  // namespace

void agree_on_configuration(bootstrap::Bootstrap& bootstrap, const Options& options,
                            const Tuning& tuning, bool has_parent, Settings& settings) {
  const Medium medium = medium_of(options.device->is_cuda(), bootstrap.spans_hosts());
  settings.thresholds = tuning.select(medium, bootstrap.size());
  if (bootstrap.rank() == 0 && !settings.tuning_path.empty())
    log_thresholds(settings, bootstrap.size());

  const AgreedConfiguration own{settings.first_epoch,
                                static_cast<std::uint8_t>(options.device->is_cuda()),
                                static_cast<std::uint8_t>(*options.check_finite),
                                static_cast<std::uint16_t>(*options.relaxed),
                                static_cast<std::uint16_t>(options.algorithm),
                                static_cast<std::uint16_t>(options.protocol),
                                settings.thresholds};
  AgreedConfiguration of_rank_0{};
  bootstrap.visit_all(own, [&](int rank, AgreedConfiguration theirs) {
    if (rank == 0) of_rank_0 = theirs;
    // Files that agreed for the parent may differ for this size, and survivors must be able to go
    // on.
    if (has_parent) settings.thresholds = theirs.thresholds = of_rank_0.thresholds;
    if (theirs == of_rank_0) return;
    const auto first = of_rank_0.to_strings();
    const auto other = theirs.to_strings();
    const auto [a, b] = std::mismatch(first.begin(), first.end() - 1, other.begin());
    throw MismatchError(concat("set-up: rank 0 has ", *a, ", rank ", rank, " has ", *b), {0, rank});
  });
}

}  // namespace allfold::comm
