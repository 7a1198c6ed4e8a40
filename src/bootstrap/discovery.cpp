#include "bootstrap/discovery.hpp"

#include <algorithm>

#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// Ranks that cannot reach the host on which their id was made may yet all be here, and need no
/// other. They have this long to find each other.
constexpr Seconds time_to_meet_without_creator{1};

/// How a rank tells the others of its host that the job spans hosts.
constexpr const char* switching_to_tcp = "set-up moves to the network";

/// Ranks that have no such digest agree with everybody.
void require_equal(const std::vector<Introduction>& ranks, Digest Introduction::*digest,
                   const char* difference) {
  int first = -1;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].*digest == Digest{}) continue;
    if (first < 0) first = rank;
    if (ranks[rank].*digest == ranks[first].*digest) continue;
    throw MismatchError(concat("set-up: rank ", first, " and rank ", rank, difference),
                        {first, rank});
  }
}

}  // namespace

Discovery::Discovery(Rendezvous rendezvous, Settings settings, Seconds timeout, Watch watch)
    : rendezvous_(std::move(rendezvous)),
      settings_(std::move(settings)),
      timeout_(timeout),
      callers_watch_(std::move(watch)),
      warning_("set-up", rendezvous_.rank, timeout) {
  // Ranks that are missing here may be waiting on other hosts.
  warning_.obstacle = [this] { return tcp_ ? tcp_->unreached() : ""; };
  if (rendezvous_.job_of_unknown_extent)
    head_search_.emplace(*rendezvous_.job_of_unknown_extent, settings_, timeout);
  // The first proof goes out at once, since another rank's refusal may end this set-up at any
  // moment, and the rank that compares the secrets must know of both.
  if (rendezvous_.public_id && rendezvous_.size > 1)
    secret_checks_.emplace_back(rendezvous_, settings_).advance();
  if (server_address_of(rendezvous_.id).port != 0) open_tcp_client(rendezvous_);
  try {
    if (!rendezvous_.spans_hosts) find_on_host();
    if (ranks_.empty()) find_over_tcp();
  } catch (const TimeoutError& error) {
    std::string hints;
    for (const SecretCheck& check : secret_checks_) {
      if (std::string suspicion = check.suspicion(); !suspicion.empty())
        hints = std::move(suspicion);
    }
    if (head_search_) hints += head_search_->obstacle();
    if (expects_other_hosts() && interface_wait_.is_pending(true))
      hints += interface_wait_.obstacle();
    throw TimeoutError(error.what() + hints, error.ranks(), error.call());
  }
}

/// Returns when all ranks have arrived, or when it is clear that some are on other hosts.
void Discovery::find_on_host() {
  const bool may_span_hosts = tcp_ || head_search_;
  // Ranks with different values of ALLFOLD_HOST_ID count as different hosts.
  const UniqueId id = may_span_hosts && !settings_.host_id.empty()
                          ? derive_id(rendezvous_.id, settings_.host_id)
                          : rendezvous_.id;
  const auto watch_both = [this, id] {
    watch();
    if (!ranks_.empty()) return;
    watch_other_hosts();
    // A generated id shows which release made it, but a launcher's variables do not.
    if (rendezvous_.public_id && Clock::now() - start_ >= time_to_meet_without_creator &&
        has_earlier_release(local_address_of(id))) {
      throw MismatchError(
          "a rank on this host runs an earlier release of Allfold; install the same one for every "
          "rank");
    }
  };
  try {
    local_.emplace(id, rendezvous_.size, rendezvous_.rank, timeout_, watch_both, warning_);
    if (tcp_) local_->watch_closely_from(std::max(first_tcp_try_, Clock::now()));
    introduce(*local_, rendezvous_);
  } catch (const Error& error) {
    local_.reset();
    if (!may_span_hosts || !ranks_.empty()) throw;
    if (!has_seen_other_hosts_) throw_unless_ranks_span_hosts(error);
  }
}

void Discovery::find_over_tcp() {
  introduce(*tcp_, *tcp_rendezvous_);
  // A launcher may count several nodes on one host.
  if (std::ranges::count(ranks_, tcp_->host(), &Introduction::host) < rendezvous_.size) return;
  tcp_->run([&] { tcp_->finish(); });
  local_.emplace(id_, rendezvous_.size, rendezvous_.rank, timeout_, callers_watch_, warning_);
  // Until all have connected, a rank that fails has no way to tell the others.
  local_->run([&] { local_->exchange({}); });
}

void Discovery::introduce(Client& client, const Rendezvous& rendezvous) {
  client.run([&] {
    const Introduction own{process_token(), client.host(), random_word(), rendezvous.secret,
                           rendezvous.scheduler_job};
    ranks_ = records_as<Introduction>(client.exchange(std::as_bytes(std::span{&own, 1})));
    // Another job may have the same id, and a server at another address.
    id_ = derive_id(rendezvous.id, concat("communicator ", ranks_.front().nonce));
    secret_checks_.clear();
    head_search_.reset();
    if (local_ && tcp_) tcp_->withdraw();
    require_equal(ranks_, &Introduction::secret,
                  " hold the same unique id, but their secrets differ; give every rank the same "
                  "ALLFOLD_SECRET, and each job an id of its own");
    require_equal(ranks_, &Introduction::scheduler_job,
                  " are in different jobs of a scheduler; give each job a MASTER_PORT of its own, "
                  "or to unite them unset SLURM_JOB_ID, PBS_JOBID and LSB_JOBID");
  });
}

void Discovery::watch() {
  if (callers_watch_) callers_watch_();
  for (SecretCheck& check : secret_checks_) check.advance();
  try {
    if (head_search_) head_search_->throw_if_hopeless();
  } catch (const Error&) {
    if (!expects_other_hosts() || !interface_wait_.excuses_failure(true)) throw;
  }
}

bool Discovery::expects_other_hosts() const {
  if (head_search_) return !head_search_->is_at_loopback();
  const std::uint64_t creator = server_address_of(rendezvous_.id).machine;
  return rendezvous_.spans_hosts || (creator != 0 && is_other_machine(creator));
}

/// Ends the wait on the Unix socket, by throwing, once it is clear that not all ranks will come.
void Discovery::watch_other_hosts() {
  search_for_head(false);
  if (tcp_ && Clock::now() >= first_tcp_try_) {
    has_seen_other_hosts_ = tcp_->poll_status().value_or(ServerStatus{}).spans_hosts != 0;
    if (has_seen_other_hosts_) throw AbortedError(switching_to_tcp);
    tcp_->throw_if_rank_is_lost();
  }
  if (Clock::now() - start_ >= time_to_meet_without_creator) throw_if_creator_is_out_of_reach();
}

// The process that generated an id listens from the start, so a refusal is final.
void Discovery::throw_if_creator_is_out_of_reach() {
  const ServerAddress creator = server_address_of(rendezvous_.id);
  if (creator.machine == 0) return;
  const bool is_elsewhere = is_other_machine(creator.machine);
  if (is_elsewhere && !tcp_) {
    throw InvalidArgumentError(
        "unique id is for one host only, and was made on another host or in another network "
        "namespace; generate one that is not local, in a process that may open a TCP port");
  }
  const Connector* connector = tcp_ ? tcp_->connector() : nullptr;
  if (connector == nullptr || !connector->is_hopeless()) return;
  // On the creator's host an id needs no server, but a rank without a timeout has no other way to
  // learn that the job is over.
  if (connector->was_answered() && (is_elsewhere || is_unlimited(timeout_))) {
    throw PeerLostError(concat("set-up: the process that made the unique id no longer listens at ",
                               connector->destination(),
                               "; it has ended, has withdrawn the id, or has used it already, "
                               "perhaps in a set-up that failed"));
  }
  if (!is_elsewhere || (!creator.addresses.empty() && interface_wait_.excuses_failure(true)))
    return;
  const std::string fault = creator.addresses.empty()
                                ? "had no address but loopback, or was confined to that"
                                : concat("cannot be reached at ", format_address(creator.addresses),
                                         ", port ", creator.port);
  throw ResourceError(
      concat("set-up: the unique id was made on another host, which ", fault,
             "; check the firewall, and that host's ALLFOLD_INTERFACE, NCCL_SOCKET_IFNAME and "
             "GLOO_SOCKET_IFNAME"));
}

/// For the handler of an `error` on the Unix socket. Its cause may only be that another rank of
/// this host has heard of other hosts first, and has left.
void Discovery::throw_unless_ranks_span_hosts(const Error& error) {
  const ErrorKind kind = error.kind();
  const bool peer_left =
      (kind == ErrorKind::aborted || kind == ErrorKind::peer_lost) && !error.ranks().empty();
  if (peer_left && std::string_view{error.what()}.ends_with(switching_to_tcp))
    return search_for_head(true);
  if (peer_left) {
    // A rank that has only just arrived has not yet found its way to other hosts, if there is one.
    poll_briefly(Seconds{0.3}, [&] {
      search_for_head(false);
      return tcp_.has_value();
    });
    if (tcp_ && ask_for_other_hosts()) return;
  }
  // Ranks that come later hear of this failure only if the TCP server has seen one of these leave.
  if (kind == ErrorKind::mismatch && tcp_ && !head_search_) ask_for_other_hosts();
  if (kind == ErrorKind::timeout && tcp_)
    throw TimeoutError(error.what() + tcp_->unreached(), error.ranks());
  throw;
}

bool Discovery::ask_for_other_hosts() {
  std::optional<ServerStatus> status;
  poll_briefly(Seconds{0.5}, [&] {
    status = tcp_->poll_status();
    return status || (tcp_->connector() != nullptr && tcp_->connector()->was_refused());
  });
  return status && status->spans_hosts != 0;
}

void Discovery::open_tcp_client(const Rendezvous& rendezvous) {
  tcp_rendezvous_ = rendezvous;
  tcp_.emplace(
      rendezvous, settings_, timeout_, [this] { watch(); }, warning_);
  // On the creator's host, ranks that start together leave the network alone.
  if (was_made_here(rendezvous.id) && settings_.host_id.empty())
    first_tcp_try_ = Clock::now() + time_to_meet_here;
}

void Discovery::search_for_head(bool waits) {
  if (tcp_ || !head_search_) return;
  const std::optional<Rendezvous> found = head_search_->advance(waits);
  if (!found) return;
  // Any user's job on this host may have a loopback address and the same port.
  if (!head_search_->is_at_loopback()) secret_checks_.emplace_back(*found, settings_);
  open_tcp_client(*found);
}

}  // namespace allfold::bootstrap
