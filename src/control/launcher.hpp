// Reads the variables through which launchers tell a process its place.
#pragma once

#include <optional>
#include <string>

#include "allfold/system.hpp"
#include "allfold/unique_id.hpp"

namespace allfold::control {

struct Job {
  Launch launch;
  /// If the launcher hands one out. Otherwise credentials.hpp makes one from the rest.
  std::optional<UniqueId> id{};
  /// All that tells the job from others. It is the same in each of the job's processes.
  std::string name{};
  /// If the name does not tell it from others: how the user can see to that.
  std::string missing_name{};
  /// Whether the name holds a random key that the launcher made for this job.
  bool name_is_secret = false;
  bool spans_hosts = false;
  /// If it spans hosts: one of them, by name or address; empty if the launcher names none.
  std::string head{};
};

/// The innermost launcher's job. Throws InvalidArgumentError if its variables make no sense.
std::optional<Job> find_job();

}  // namespace allfold::control
