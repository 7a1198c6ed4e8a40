// Reads the variables through which launchers tell a process its place.
#pragma once

#include <optional>

#include "allfold/system.hpp"
#include "allfold/unique_id.hpp"

namespace allfold::control {

struct Job {
  Launch launch;
  /// The same in all of the job's processes, and in no other job's.
  UniqueId id;
  bool spans_hosts = false;
  /// If it spans hosts: one of them, by name or address; empty if the launcher names none.
  std::string head{};
};

/// The innermost launcher's job. Throws InvalidArgumentError if its variables make no sense.
std::optional<Job> find_job();

}  // namespace allfold::control
