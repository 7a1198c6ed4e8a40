#include "comm/launched.hpp"

#include <list>

#include "bootstrap/credentials.hpp"
#include "bootstrap/head_search.hpp"
#include "bootstrap/secret_check.hpp"
#include "multihost/backend.hpp"

namespace allfold::comm {
namespace {

using bootstrap::HostCount;

/// `search` is null if it is known whether the job spans hosts.
void join_with_secret_check(CommunicatorState& state, bootstrap::Rendezvous place,
                            const bootstrap::Credentials& credentials, const Settings& settings,
                            bootstrap::HeadSearch* search) {
  std::list<std::unique_ptr<bootstrap::SecretCheck>> checks;
  checks.push_back(bootstrap::SecretCheck::start(credentials, place, settings));
  place.watch = [&] {
    for (const auto& check : checks) check->advance();
    if (search != nullptr && !checks.empty()) search->throw_if_hopeless();
  };
  place.on_meeting = [&] { checks.clear(); };
  std::optional<bootstrap::HeadSearch::Result> wide;
  if (search != nullptr) {
    place.across_hosts = [&](bool is_needed) -> const bootstrap::Rendezvous* {
      if (!(wide = search->advance(is_needed))) return nullptr;
      // Any user's job on this host may have a loopback address and the same port.
      if (!search->is_at_loopback())
        checks.push_back(bootstrap::SecretCheck::start(wide->credentials, wide->place, settings));
      wide->place.spans_hosts = false;
      wide->place.on_meeting = place.on_meeting;
      return &wide->place;
    };
  }
  // Another rank's refusal may end this one's set-up at any moment, and the referee must know of
  // both.
  if (place.size > 1) place.watch();
  try {
    state.join(place);
  } catch (const TimeoutError& error) {
    if (checks.empty()) throw;
    std::string hint = checks.back()->suspicion();
    if (hint.empty()) hint = checks.front()->suspicion();
    if (search != nullptr) hint += search->obstacle();
    throw TimeoutError(error.what() + hint, error.ranks());
  }
}

/// What the launcher leaves open may follow from the place at which the ranks would meet.
HostCount hosts_of(const bootstrap::LaunchedJob& job, const Settings& settings) {
  if (job.hosts != HostCount::unknown) return job.hosts;
  const auto [host, port] = bootstrap::head_of(job, settings);
  // Only the meeting's port tells this job from others.
  if (port != 0 && !job.missing_name.empty()) return HostCount::several;
  // PyTorch's store listens on every interface, even where MASTER_ADDR is a loopback address.
  const bool is_loopback = job.port != 0 ? host == "localhost"
                                         : !job.is_named_by_head && bootstrap::names_loopback(host);
  const bool is_confined = host.empty() || (is_loopback && settings.host_id.empty());
  return is_confined ? HostCount::one : HostCount::unknown;
}

}  // namespace

// The hub frees the id's name before any rank returns, so each call can use the same id.
std::function<void(CommunicatorState&)> prepare_to_join(bootstrap::LaunchedJob job,
                                                        const Settings& settings) {
  const Launch& launch = job.launch;
  if (job.id) {
    bootstrap::check_id(*job.id);
    if (!bootstrap::stands_for_address(*job.id)) {
      bootstrap::Rendezvous place{*job.id, launch.size, launch.rank};
      place.secret = bootstrap::digest_of_secret(*job.id, true);
      return [place](CommunicatorState& state) { state.join(place); };
    }
    return prepare_to_join(*job.id, launch.size, launch.rank);
  }
  job.hosts = hosts_of(job, settings);
  // Jobs with different heads may share this host. Across hosts they meet in different places.
  if (job.is_named_by_head && !bootstrap::names_this_host(job.head)) job.name_on_host += job.head;
  std::optional<bootstrap::HeadNode> head;
  if (job.hosts == HostCount::several)
    head = bootstrap::find_head(job, settings,
                                bootstrap::resolve(bootstrap::head_of(job, settings).host));
  const bootstrap::Credentials credentials =
      bootstrap::credentials_for(job, head && head->port != 0);
  bootstrap::Rendezvous place =
      head ? bootstrap::place_at(*head, credentials.id, launch)
           : bootstrap::Rendezvous{credentials.id, launch.size, launch.rank};
  place.scheduler_job = bootstrap::digest_of_scheduler_job(job, credentials.id);
  return [=](CommunicatorState& state) {
    std::optional<bootstrap::HeadSearch> search;
    if (job.hosts == HostCount::unknown) search.emplace(job, settings, *state.options().timeout);
    join_with_secret_check(state, place, credentials, settings, search ? &*search : nullptr);
  };
}

std::function<void(CommunicatorState&)> prepare_to_join(const UniqueId& id, int size, int rank) {
  if (bootstrap::stands_for_address(id)) {
    std::string head;
    for (const bootstrap::Address& address : bootstrap::server_address_of(id).addresses)
      head += concat(head.empty() ? "" : ",", bootstrap::format_address(address));
    return prepare_to_join(
        bootstrap::job_at_address(id, head.empty() ? "localhost" : head, size, rank),
        read_settings());
  }
  bootstrap::Rendezvous place{id, size, rank};
  // An id may unite programs that were launched apart, so a rank need not have a secret at all.
  place.secret = bootstrap::digest_of_secret(id, false);
  return [place](CommunicatorState& state) { state.join(place); };
}

}  // namespace allfold::comm
