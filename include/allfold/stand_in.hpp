// For adapters that put Allfold behind the name of another library.
#pragma once

#include <chrono>
#include <cstdint>

#include "allfold/communicator.hpp"
#include "allfold/export.hpp"
#include "allfold/group.hpp"

namespace allfold {

enum class Library : std::uint8_t { nccl, gloo };

/// Says that this process uses Allfold under the name of `library`. From then on, a variable that
/// this library would not read only orders the network interfaces, and rules none out.
ALLFOLD_API void stand_in_for(Library library) noexcept;

/// What an adapter says of its own doings, so that statistics describe the program.
class ALLFOLD_API Adapter {
 public:
  /// Makes `helper` a child of `main`, which has the same ranks and takes its place among the job's
  /// communicators. Every rank calls it.
  static void nest(Communicator& helper, Communicator& main);
  /// The rank's calls so far were the adapter's own, and leave its statistics. Any thread.
  static void forget_calls(const Communicator& comm);
  /// Counts the time from `since` until now, in which the adapter has polled for a message of
  /// `peer`, as a wait for that rank. Any thread.
  static void count_wait(const Communicator& comm, int peer,
                         std::chrono::steady_clock::time_point since);
  /// Shows such a wait in `allfold status` while it lasts. A `since` of zero ends that.
  static void show_wait(const Communicator& comm, int peer,
                        std::chrono::steady_clock::time_point since);
  /// The program has started the CPU collectives that follow, and all others with this number,
  /// without waiting in between. Their waits then count once. It started these at `ready`. A
  /// `burst` of zero ends that.
  static void set_burst(const Communicator& comm, std::uint64_t burst,
                        std::chrono::steady_clock::time_point ready);
  /// The same on a GPU, for collectives whose input is ready once `stream` has got as far as it is
  /// now. Unless `burst` is zero, this puts a small kernel there.
  static void set_burst(Communicator& comm, std::uint64_t burst, Stream stream);
  /// As `Request::done`, but it does not count as the program's look at the request.
  [[nodiscard]] static bool is_done(const Request& request);
};

}  // namespace allfold
