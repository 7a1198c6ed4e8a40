#include "bootstrap/head_search.hpp"

#include <algorithm>
#include <cmath>

#include "bootstrap/devices.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// A container's name may get its address late.
constexpr milliseconds retry_period{500};
constexpr Seconds time_until_warning{5};
constexpr milliseconds probe_period{1500};

}  // namespace

HeadSearch::HeadSearch(LaunchedJob job, Settings settings, Seconds timeout)
    : job_(std::move(job)), settings_(std::move(settings)), timeout_(timeout) {}

std::optional<Rendezvous> HeadSearch::advance(bool is_needed) {
  if (is_needed) return search(true);
  if (Clock::now() < next_try_) return std::nullopt;
  try {
    std::optional<Rendezvous> result = search(false);
    if (result) obstacle_.reset();
    return result;
  } catch (const Error& error) {
    obstacle_ = error;
    next_try_ = Clock::now() + retry_period;
    const bool expects_other_hosts = !head_ || !head_->is_here || has_heard_from_other_host_;
    if (expects_other_hosts && !is_at_loopback() && Clock::now() - start_ >= time_until_warning)
      log_once(LogLevel::warn, "set-up is waiting" + obstacle());
    return std::nullopt;
  }
}

std::string HeadSearch::obstacle() const {
  return obstacle_ ? concat("; ranks on other hosts cannot be met: ", obstacle_->what()) : "";
}

bool HeadSearch::is_at_loopback() const {
  return settings_.host_id.empty() && names_loopback(head_of(job_, settings_).host);
}

void HeadSearch::throw_if_hopeless() {
  if (job_.port == 0) return;
  const Seconds waited = Clock::now() - start_;
  const bool is_first = job_.launch.rank == 0;
  const bool is_here = head_ && head_->is_here;
  // The address is rank 0's, so only on its host may the job yet turn out to need no network.
  const bool may_be_alone = is_here && (is_port_free_ || !is_first);
  if (obstacle_ && !may_be_alone && waited >= time_until_warning) obstacle_->raise();
  if (!head_) return;
  const auto has_waited = [&](int warnings) {
    return std::isinf(timeout_.count()) && waited >= warnings * settings_.warn_after;
  };
  const auto where = [&] { return concat(head_of(job_, settings_).host, ", port ", head_->port); };
  if (!is_here) {
    if (obstacle_ || has_answered()) return;
    if (is_first && waited >= time_until_warning) {
      throw InvalidArgumentError(concat("set-up: rank 0 is to listen at ", where(),
                                        ", but that is no address of its host and does not lead "
                                        "there; set NCCL_COMM_ID to an address of rank 0's host"));
    }
    if (is_first || !has_waited(2)) return;
    throw ResourceError(concat("set-up: rank 0 has not answered at ", where(), " within ",
                               2 * settings_.warn_after.count(),
                               " s; it has failed or not started, another program has the port, "
                               "or NCCL_COMM_ID names another host than rank 0's"));
  }
  // A rank on another host may have failed without a way to say so.
  if (!has_waited(1) || is_at_loopback() || std::exchange(has_tried_network_, true)) return;
  if (const AllowedInterfaces allowed = allowed_interfaces(settings_); allowed.is_loopback_only()) {
    throw InvalidArgumentError(
        concat("set-up: ranks are missing, and those on other hosts cannot reach ", where(),
               ", as ", allowed.variable, " leaves only loopback"));
  }
  // The key file that other hosts would need may be unusable.
  rendezvous_at(*head_, job_);
}

// The listener challenges whoever connects.
bool HeadSearch::has_answered() {
  for (Connection& probe : probes_) {
    const auto message = probe.receive();
    has_answered_ |= message && std::holds_alternative<Challenge>(*message);
  }
  if (!has_answered_ && Clock::now() < next_probe_) return false;
  probes_.clear();
  if (has_answered_) return true;
  next_probe_ = Clock::now() + probe_period;
  for (const Address& address : head_->addresses)
    probes_.push_back(Connection::open({address, head_->port}));
  return false;
}

std::optional<Rendezvous> HeadSearch::search(bool is_needed) {
  if (!head_) {
    std::optional<std::vector<Address>> addresses = look_up(is_needed);
    if (!addresses) return std::nullopt;
    head_ = find_head(job_, settings_, std::move(*addresses));
  }
  if (job_.port != 0 && job_.launch.rank == 0 && !is_port_free_ && !is_needed) {
    const ListeningSocket trial(head_->port, is_loopback_only(settings_));
    is_port_free_ = true;
  }
  // On the head, no key file is made until there is a sign of another host.
  const bool may_be_alone = head_->is_here && settings_.host_id.empty() && !is_needed;
  if (may_be_alone && !has_secret(job_) && !has_heard_from_other_host()) return std::nullopt;
  socket_.reset();
  return rendezvous_at(*head_, job_);
}

// A name server may take long to answer, and the call cannot be cancelled.
std::optional<std::vector<Address>> HeadSearch::look_up(bool waits) {
  if (!lookup_.valid()) {
    const std::string host = head_of(job_, settings_).host;
    if (host == "localhost") return std::vector{loopback};
    const auto count = static_cast<std::size_t>(std::ranges::count(host, ',')) + 1;
    if (auto addresses = resolve(host, true); addresses.size() == count) return addresses;
    const auto task = std::make_shared<std::packaged_task<std::vector<Address>()>>(
        [host] { return resolve(host); });
    start_thread("allfold-lookup", [task] { (*task)(); }).detach();
    lookup_ = task->get_future();
  }
  if (!waits && lookup_.wait_for(milliseconds{1}) != std::future_status::ready) return std::nullopt;
  return lookup_.get();
}

// Ranks on other hosts connect to this port again and again.
bool HeadSearch::has_heard_from_other_host() {
  if (has_heard_from_other_host_ || !head_->serves || is_at_loopback())
    return has_heard_from_other_host_;
  if (!socket_)
    socket_.emplace(port_for(public_id_across_hosts(job_)), is_loopback_only(settings_));
  for (int turn = 0; turn < job_.launch.size && !has_heard_from_other_host_; ++turn) {
    const Connection connection = socket_->accept();
    if (!connection) break;
    has_heard_from_other_host_ = !includes_this_host({connection.peer_address()});
  }
  return has_heard_from_other_host_;
}

}  // namespace allfold::bootstrap
