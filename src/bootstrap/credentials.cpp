#include "bootstrap/credentials.hpp"

#include <cstdlib>

#include "allfold/error.hpp"
#include "bootstrap/key_file.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

std::string secret_in_environment() {
  const char* value = std::getenv("ALLFOLD_SECRET");
  return value == nullptr ? "" : std::string{trimmed(value)};
}

UniqueId named_id(const LaunchedJob& job) {
  return job.hosts == HostCount::several
             ? id_for_wide_job(job.name)
             : id_for_job(job.name + job.name_on_host + job.scheduler_job);
}

}  // namespace

// Other users' jobs may have the same name, and must not be taken for ranks with a wrong secret.
UniqueId public_id_of(const LaunchedJob& job) {
  const bool counts_head = job.hosts == HostCount::several && job.is_named_by_head && job.port == 0;
  return derive_id(named_id(job),
                   concat("public ", counts_head ? job.head : "", " ", job.scheduler_job));
}

Digest digest_of_scheduler_job(const LaunchedJob& job, const UniqueId& id) {
  if (job.scheduler_job.empty()) return {};
  return prove(derive_id(id, job.scheduler_job), "scheduler", 0);
}

bool has_secret(const LaunchedJob& job) {
  return job.name_is_secret || !secret_in_environment().empty() || key_file_exists();
}

Credentials credentials_for(const LaunchedJob& job, bool has_own_port) {
  std::string secret = secret_in_environment();
  if (!job.missing_name.empty() && !has_own_port && secret.empty() && job.launch.size > 1) {
    throw InvalidArgumentError(
        concat("nothing tells this job from another, so their ranks could mix: ", job.missing_name,
               ", or set ALLFOLD_SECRET to a random word that only this job's ranks have"));
  }
  SecretSource source = secret.empty() ? SecretSource::none : SecretSource::variable;
  if (secret.empty() && job.hosts == HostCount::several && !job.name_is_secret) {
    secret = read_key_file();
    source = SecretSource::key_file;
  }
  return {derive_id(named_id(job), "secret " + secret), public_id_of(job), source};
}

Digest digest_of_secret(const UniqueId& id, bool even_if_unset) {
  const std::string secret = secret_in_environment();
  if (secret.empty() && !even_if_unset) return {};
  return prove(derive_id(id, "secret " + secret), "secret", 0);
}

}  // namespace allfold::bootstrap
