// Reads the variables through which launchers tell a process its rank and its job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "allfold/system.hpp"
#include "allfold/unique_id.hpp"

namespace allfold::bootstrap {

/// What the launcher's variables say of a job's hosts.
enum class HostCount : std::uint8_t { one, several, unknown };

struct LaunchedJob {
  Launch launch;
  /// If the launcher hands one out. Otherwise rendezvous.hpp makes one from the rest.
  std::optional<UniqueId> id{};
  /// All that tells the job from others. It is the same in each of the job's processes.
  std::string name{};
  /// What else tells it from others, but is the same only in the processes of one host.
  std::string name_on_host{};
  /// The job of Slurm, PBS or LSF, which a process that was started over ssh does not have. Ranks
  /// that have one must agree on it.
  std::string scheduler_job{};
  /// Whether `head` tells it from others too. Its processes may write that in different ways.
  bool is_named_by_head = false;
  /// If the name does not tell it from others: how the user can see to that.
  std::string missing_name{};
  /// Whether the name holds a random key that the launcher made for this job.
  bool name_is_secret = false;
  HostCount hosts = HostCount::one;
  /// One of its hosts, by name or address; empty if the launcher names none.
  std::string head{};
  /// The port on that host that is set aside for Allfold, or 0.
  std::uint16_t port = 0;
};

/// Without the spaces around it, and empty if it is not set.
std::string text_of(const char* variable);

/// The job that an id from `UniqueId::from_address` stands for.
LaunchedJob job_at_address(const UniqueId& id, std::string head, int size, int rank);

/// The innermost launcher's job. Throws InvalidArgumentError if its variables make no sense.
std::optional<LaunchedJob> find_job();

}  // namespace allfold::bootstrap
