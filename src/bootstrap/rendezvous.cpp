#include "bootstrap/rendezvous.hpp"

#include "allfold/error.hpp"
#include "bootstrap/address.hpp"
#include "bootstrap/interface_wait.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

Digest digest_of_secret(const UniqueId& id, const std::string& secret) {
  return prove(derive_id(id, "secret " + secret), "secret", 0);
}

UniqueId named_id(const LaunchedJob& job) {
  return job.hosts == HostCount::several
             ? id_for_wide_job(job.name)
             : id_for_job(job.name + job.name_on_host + job.scheduler_job);
}

// Other users' jobs may have the same name, and must not be taken for ranks with a wrong secret.
UniqueId public_id_of(const LaunchedJob& job) {
  const bool counts_head = job.hosts == HostCount::several && job.is_named_by_head && job.port == 0;
  return derive_id(named_id(job),
                   concat("public ", counts_head ? job.head : "", " ", job.scheduler_job));
}

/// Throws InvalidArgumentError if nothing tells the job from others, which a port that the user
/// chose for its server does.
Rendezvous from_name_and_secret(const LaunchedJob& job, bool has_own_port) {
  std::string secret = text_of("ALLFOLD_SECRET");
  if (!job.missing_name.empty() && !has_own_port && secret.empty() && job.launch.size > 1) {
    throw InvalidArgumentError(
        concat("nothing tells this job from another, so their ranks could mix: ", job.missing_name,
               ", or set ALLFOLD_SECRET to a random word that only this job's ranks have"));
  }
  Rendezvous result{.size = job.launch.size, .rank = job.launch.rank};
  if (!secret.empty()) {
    result.secret_source = SecretSource::variable;
  } else if (job.hosts == HostCount::several && !job.name_is_secret) {
    secret = read_key_file();
    result.secret_source = SecretSource::key_file;
  }
  result.id = derive_id(named_id(job), "secret " + secret);
  result.public_id = public_id_of(job);
  if (!job.scheduler_job.empty())
    result.scheduler_job = prove(derive_id(result.id, job.scheduler_job), "scheduler", 0);
  return result;
}

/// What the launcher leaves open may follow from the address at which the server would be.
HostCount hosts_of(const LaunchedJob& job, const Settings& settings) {
  if (job.hosts != HostCount::unknown) return job.hosts;
  const auto [host, port] = head_of(job, settings);
  // Only the server's port tells this job from others.
  if (port != 0 && !job.missing_name.empty()) return HostCount::several;
  // PyTorch's store listens on every interface, even where MASTER_ADDR is a loopback address.
  const bool is_loopback =
      job.port != 0 ? host == "localhost" : !job.is_named_by_head && names_loopback(host);
  const bool is_confined = host.empty() || (is_loopback && settings.host_id.empty());
  return is_confined ? HostCount::one : HostCount::unknown;
}

}  // namespace

Rendezvous rendezvous_for(const UniqueId& id, int size, int rank) {
  if (stands_for_address(id)) {
    const std::string head = format_address(server_address_of(id).addresses, ",");
    return rendezvous_for(job_at_address(id, head.empty() ? "localhost" : head, size, rank),
                          read_settings());
  }
  // An id may unite programs that were launched apart, so a rank need not have a secret at all.
  const std::string secret = text_of("ALLFOLD_SECRET");
  return {.id = id,
          .size = size,
          .rank = rank,
          .secret = secret.empty() ? Digest{} : digest_of_secret(id, secret)};
}

Rendezvous rendezvous_for(LaunchedJob job, const Settings& settings) {
  if (job.id) {
    check_id(*job.id);
    Rendezvous result = rendezvous_for(*job.id, job.launch.size, job.launch.rank);
    // Among the ranks of one launcher, having no secret differs from having one.
    if (!stands_for_address(*job.id))
      result.secret = digest_of_secret(*job.id, text_of("ALLFOLD_SECRET"));
    return result;
  }
  job.hosts = hosts_of(job, settings);
  // Jobs with different heads may share this host. Across hosts their servers are apart.
  if (job.is_named_by_head && !names_this_host(job.head)) job.name_on_host += job.head;
  if (job.hosts == HostCount::several) {
    const std::string head = head_of(job, settings).host;
    std::vector<Address> addresses = resolve(head);
    InterfaceWait wait(settings);
    if (const bool is_elsewhere = !includes_this_host(addresses);
        !head.empty() && wait.is_pending(is_elsewhere)) {
      wait.wait(is_elsewhere);
      // The name server may have been out of reach.
      addresses = resolve(head);
    }
    return rendezvous_at(find_head(job, settings, std::move(addresses)), job);
  }
  Rendezvous result = from_name_and_secret(job, false);
  if (job.hosts == HostCount::unknown) result.job_of_unknown_extent = std::move(job);
  return result;
}

Rendezvous rendezvous_at(const HeadNode& head, LaunchedJob job) {
  job.hosts = HostCount::several;
  Rendezvous result = from_name_and_secret(job, head.port != 0);
  const std::uint16_t port = head.port != 0 ? head.port : port_for(result.id);
  result.id = with_server_address(result.id, {0, port, head.addresses});
  result.spans_hosts = true;
  result.serves = head.serves;
  return result;
}

UniqueId public_id_across_hosts(LaunchedJob job) {
  job.hosts = HostCount::several;
  return public_id_of(job);
}

bool has_secret(const LaunchedJob& job) {
  return job.name_is_secret || !text_of("ALLFOLD_SECRET").empty() || key_file_exists();
}

}  // namespace allfold::bootstrap
