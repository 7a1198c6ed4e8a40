// From a unique id or a launcher's variables to all that a rank needs to find the others.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/identity.hpp"
#include "bootstrap/launcher.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

/// Runs now and then in every wait, and may throw to give up.
using Watch = std::function<void()>;

/// Where a rank of a launcher's job got its secret.
enum class SecretSource : std::uint8_t { none, variable, key_file };

/// Who a rank is in a communicator that is about to be set up, and where it finds the others.
struct Rendezvous {
  /// If it holds a server's address, the ranks may be on several hosts.
  UniqueId id{};
  int size = 1;
  int rank = 0;
  /// The ranks are known to be on several hosts, so they do not look for each other on this one.
  bool spans_hosts = false;
  /// This rank starts the TCP server, at the address in the id.
  bool serves = false;
  /// The key of this rank's host, if it has one from an earlier communicator.
  std::optional<std::uint64_t> host{};
  /// Stands for ALLFOLD_SECRET where the id does not. The ranks that have one must agree on it.
  Digest secret{};
  /// Likewise for the job of Slurm, PBS or LSF.
  Digest scheduler_job{};

  // The rest is for a launcher's job, whose id follows from its name and a secret.

  /// Follows from the name alone. It admits nobody: it lets ranks whose secrets differ find out.
  std::optional<UniqueId> public_id{};
  SecretSource secret_source = SecretSource::none;
  /// The job, if its launcher does not say whether it spans hosts (head_search.hpp).
  std::optional<LaunchedJob> job_of_unknown_extent{};
};

/// For a rank that was given an id, which may only stand for an address.
Rendezvous rendezvous_for(const UniqueId& id, int size, int rank);
/// For this process's rank in a launcher's job. Throws at once if it cannot join safely.
Rendezvous rendezvous_for(LaunchedJob job, const Settings& settings);

struct HostAndPort {
  std::string host;
  /// 0 unless the user chose one.
  std::uint16_t port;
};
/// What ALLFOLD_ADDRESS says, or else the launcher.
HostAndPort head_of(const LaunchedJob& job, const Settings& settings);

/// The host at which the TCP server of a launcher's job runs.
struct HeadNode {
  std::vector<Address> addresses;
  /// 0 unless the user chose one.
  std::uint16_t port;
  /// Whether it is this rank's host.
  bool is_here;
  /// Whether this rank starts the server.
  bool serves;
};
/// `addresses` are those of `head_of`. Throws InvalidArgumentError if the ranks cannot connect
/// there.
HeadNode find_head(const LaunchedJob& job, const Settings& settings,
                   std::vector<Address> addresses);

/// For a job that spans hosts. It reads or makes the key file if the job has no other secret.
Rendezvous rendezvous_at(const HeadNode& head, LaunchedJob job);
/// The `public_id` that `rendezvous_at` would give.
UniqueId public_id_across_hosts(LaunchedJob job);
/// Whether `rendezvous_at` would make no key file.
bool has_secret(const LaunchedJob& job);

/// The secret of a user's jobs across hosts, where neither the launcher nor a variable gives one.
inline constexpr const char* key_file_name = "~/.allfold/key";

/// The key in that file, which is made if there is none. Any number of processes may race to do so.
/// Throws ResourceError if it cannot be made or read, and InvalidArgumentError if it is no secret.
std::string read_key_file();

bool key_file_exists();

}  // namespace allfold::bootstrap
