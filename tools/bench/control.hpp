// How the benchmark's ranks keep in step and pool their findings, outside the timed calls.
#pragma once

#include <algorithm>
#include <fstream>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "allfold/communicator.hpp"

namespace allfold::bench {

/// A CPU communicator of all ranks, apart from those that are timed.
class ControlComm {
 public:
  explicit ControlComm(Communicator on_cpu) : comm_(std::move(on_cpu)) {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    const std::size_t kernel = std::hash<std::string>{}(boot);
    most_on_a_machine_ =
        max(static_cast<int>(std::ranges::count(all_gather<std::size_t>({kernel}), kernel)));
  }

  [[nodiscard]] int rank() const { return comm_.rank(); }
  [[nodiscard]] int size() const { return comm_.size(); }

  /// Whether all ranks run under one kernel, so that their times can be compared.
  [[nodiscard]] bool shares_clock() const { return most_on_a_machine_ == size(); }
  /// Containers on one machine may be several hosts, but share its memory.
  [[nodiscard]] int most_on_a_machine() const { return most_on_a_machine_; }

  void barrier() { comm_.barrier(); }

  /// Ranks leave this at nearly the same moment: the first barrier wakes those that slept.
  void line_up() {
    barrier();
    barrier();
  }

  /// What `make` returns on rank 0.
  template <class Make>
  auto broadcast(Make make) {
    decltype(make()) value{};
    if (rank() == 0) value = make();
    comm_.broadcast(std::as_writable_bytes(std::span{&value, 1}), 0);
    return value;
  }

  /// Every rank's values, in rank order.
  template <class T>
  std::vector<T> all_gather(const std::vector<T>& own) {
    std::vector<T> all(own.size() * size());
    comm_.all_gather(std::as_bytes(std::span{own}), std::as_writable_bytes(std::span{all}));
    return all;
  }

  template <class T>
  T sum(T own) {
    const std::vector<T> all = all_gather<T>({own});
    return std::accumulate(all.begin(), all.end(), T{});
  }

  template <class T>
  T max(T own) {
    return std::ranges::max(all_gather<T>({own}));
  }

 private:
  Communicator comm_;
  int most_on_a_machine_ = 0;
};

/// Peers have no timeout of their own, so the benchmark keeps one for them.
///
/// Ends the process, and blames `activity`, unless it is called again within about `seconds`.
/// Allfold's own timeout, which says more, comes first. `activity` must be a literal.
void expect_progress(const char* activity, int seconds);

}  // namespace allfold::bench
