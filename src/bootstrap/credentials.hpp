// What a rank joins with, beyond its launcher's variables or its unique id.
#pragma once

#include <cstdint>

#include "allfold/unique_id.hpp"
#include "bootstrap/identity.hpp"
#include "bootstrap/launcher.hpp"

namespace allfold::bootstrap {

/// What a rank adds to the launcher's variables.
enum class SecretSource : std::uint8_t { none, variable, key_file };

struct Credentials {
  /// Follows from the job's name and the secret, so only ranks with both can meet.
  UniqueId id;
  /// Follows from the name alone. It admits nobody: it lets ranks whose secrets differ find out.
  UniqueId public_id;
  SecretSource source = SecretSource::none;
};

UniqueId public_id_of(const LaunchedJob& job);

/// Stands for the scheduler's job among the holders of `id`. All zeroes if there is none.
Digest digest_of_scheduler_job(const LaunchedJob& job, const UniqueId& id);

/// Whether `credentials_for` would make no key file, even across hosts.
bool has_secret(const LaunchedJob& job);

/// Reads or makes the key file if the job is known to span hosts and needs it. Throws
/// InvalidArgumentError if nothing tells the job from others, which a port that the user chose for
/// its meeting does.
Credentials credentials_for(const LaunchedJob& job, bool has_own_port);

/// Stands for this process's ALLFOLD_SECRET among the holders of `id`. All zeroes if that is unset,
/// unless `even_if_unset`.
Digest digest_of_secret(const UniqueId& id, bool even_if_unset);

}  // namespace allfold::bootstrap
