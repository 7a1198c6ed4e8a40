// Which of a rank's threads belong to which library, so that none is charged for another's.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <optional>

namespace allfold::bench {

/// Microseconds of CPU time that the calling thread has used.
double own_cpu_time();

/// A thread belongs to the library that was running when it appeared. Libraries go by their place
/// in the run, where Allfold's is 0. Only the thread that made this may use it.
class LibraryThreads {
 public:
  /// The threads that exist now are Allfold's, since they come from the control communicator.
  LibraryThreads() { assign_new(0); }

  /// Gives the threads that are new since the last call to `library`. Without one they serve all
  /// libraries, as the CUDA driver's do.
  void assign_new(std::optional<std::size_t> library);
  /// Waits until all of the library's threads sleep. False if some keep running.
  [[nodiscard]] bool wait_until_idle(std::size_t library) const;
  /// Microseconds of CPU time used by its threads and the shared ones, without the calling thread.
  [[nodiscard]] double cpu_time(std::size_t library) const;

 private:
  [[nodiscard]] bool is_running(std::size_t library) const;

  std::map<pid_t, std::optional<std::size_t>> owners_;
};

}  // namespace allfold::bench
