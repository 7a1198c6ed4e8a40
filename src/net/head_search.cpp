#include "net/head_search.hpp"

#include <algorithm>

#include "base/process.hpp"
#include "net/meeting.hpp"

namespace allfold::net {
namespace {

using std::chrono::milliseconds;

/// A container's name may get its address late.
constexpr milliseconds retry_period{500};
constexpr Seconds time_until_warning{5};

}  // namespace

HeadSearch::HeadSearch(control::Job job, Settings settings)
    : job_(std::move(job)), settings_(std::move(settings)), next_try_(start_ + time_to_meet_here) {}

std::optional<HeadSearch::Result> HeadSearch::advance(bool is_needed) {
  if (is_needed) return search(true);
  if (Clock::now() < next_try_) return std::nullopt;
  try {
    std::optional<Result> result = search(false);
    if (result) obstacle_.clear();
    return result;
  } catch (const Error& error) {
    obstacle_ = error.what();
    next_try_ = Clock::now() + retry_period;
    const bool expects_other_hosts = !head_ || !head_->is_here || was_called_;
    if (expects_other_hosts && Clock::now() - start_ >= time_until_warning)
      log_once(LogLevel::warn, "set-up is waiting" + obstacle());
    return std::nullopt;
  }
}

std::string HeadSearch::obstacle() const {
  return obstacle_.empty() ? "" : "; ranks on other hosts cannot be met: " + obstacle_;
}

std::optional<HeadSearch::Result> HeadSearch::search(bool is_needed) {
  if (!head_) {
    std::optional<std::vector<Address>> addresses = look_up(is_needed);
    if (!addresses) return std::nullopt;
    head_ = find_head(job_, settings_, std::move(*addresses));
  }
  control::Job across_hosts = job_;
  across_hosts.hosts = control::HostCount::several;
  // On the head, no key file is made until there is a sign of another host.
  const bool may_be_alone = head_->is_here && settings_.host_id.empty() && !is_needed;
  if (may_be_alone && !control::has_secret(job_) && !was_called_from_elsewhere(across_hosts))
    return std::nullopt;
  port_.reset();
  const control::Credentials credentials = control::credentials_for(across_hosts, head_->port != 0);
  return Result{credentials, place_at(*head_, credentials.id, job_.launch)};
}

// A name server may take long to answer, and the call cannot be cancelled.
std::optional<std::vector<Address>> HeadSearch::look_up(bool waits) {
  if (!lookup_.valid()) {
    const std::string host = head_of(job_, settings_).host;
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
bool HeadSearch::was_called_from_elsewhere(const control::Job& across_hosts) {
  if (was_called_ || !head_->serves) return was_called_;
  if (!port_)
    port_.emplace(port_for(control::public_id_of(across_hosts)), is_loopback_only(settings_));
  for (int turn = 0; turn < job_.launch.size && !was_called_; ++turn) {
    const Connection connection = port_->accept();
    if (!connection) break;
    was_called_ = !includes_this_host({connection.peer_address()});
  }
  return was_called_;
}

}  // namespace allfold::net
