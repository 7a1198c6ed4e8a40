#include "bootstrap/bootstrap.hpp"

#include <algorithm>

#include "bootstrap/discovery.hpp"

namespace allfold::bootstrap {

Bootstrap::Bootstrap(const Rendezvous& rendezvous, Seconds timeout, Watch watch,
                     const Settings& settings)
    : rank_(rendezvous.rank),
      timeout_(timeout),
      discovery_(std::make_unique<Discovery>(rendezvous, settings, timeout, std::move(watch))) {
  for (const Introduction& each : discovery_->ranks()) {
    members_.push_back(size());
    processes_.push_back(each.process);
    hosts_.push_back(each.host);
  }
}

Bootstrap::~Bootstrap() = default;

bool Bootstrap::spans_hosts() const { return discovery_->spans_hosts(); }
const Address& Bootstrap::address() const { return discovery_->address(); }
const UniqueId& Bootstrap::id() const { return discovery_->id(); }
std::uint64_t Bootstrap::hash() const { return discovery_->ranks().front().nonce; }
void Bootstrap::finish() { discovery_->client().finish(); }
void Bootstrap::check() { discovery_->client().check(); }
void Bootstrap::fail(const Error& error) noexcept { discovery_->client().fail(error); }
void Bootstrap::run(const std::function<void()>& steps) { discovery_->client().run(steps); }

std::vector<std::span<const std::byte>> Bootstrap::exchange(std::span<const std::byte> mine) {
  return discovery_->client().exchange(mine);
}

void Bootstrap::on_this_host(const std::function<void(Bootstrap&)>& steps) {
  if (!spans_hosts()) return steps(*this);
  std::vector<int> members = members_;
  std::erase_if(members, [&](int rank) { return hosts_[rank] != hosts_[rank_]; });
  const Rendezvous rendezvous{
      derive_id(id(), concat("host ", members.front())), static_cast<int>(members.size()),
      static_cast<int>(std::ranges::find(members, rank_) - members.begin())};
  try {
    // The whole communicator's deadline comes first, since it names the ranks by the numbers that
    // the user knows. So does its warning, and a finite limit keeps the host from printing another.
    Bootstrap host(rendezvous, std::min(timeout_ + Seconds{1}, Seconds::max()), [&] { check(); });
    host.members_ = members;
    steps(host);
    host.finish();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::peer_lost || error.ranks().empty()) throw;
    // This error has the host's numbers. The whole communicator soon hears of the same cause,
    // unless its server is stopped or cut off.
    poll_briefly(Seconds{1}, [&] {
      check();
      return false;
    });
    const int culprit = error.ranks().front();
    if (culprit >= std::ssize(members)) throw;
    throw lost_in_set_up(members[culprit]);
  }
}

Descriptor Bootstrap::pass_descriptor(int from, int fd) {
  return discovery_->host_client().pass_file(from, fd);
}

void Bootstrap::share_descriptors(int fd, const std::function<void(int, Descriptor)>& take) {
  if (std::ranges::count(processes_, processes_[rank_]) == size()) return;
  const auto offered = all_gather<std::uint8_t>(fd >= 0);
  // One at a time: the kernel limits the descriptors that a user has in flight.
  for (int from = 0; from < size(); ++from) {
    if (offered[from] == 0) continue;
    Descriptor received = pass_descriptor(from, fd);
    if (processes_[from] != processes_[rank_]) take(from, std::move(received));
  }
}

std::shared_ptr<SharedMemory> Bootstrap::share_memory(const char* name, std::size_t bytes,
                                                      SharedMemory::File use) {
  Descriptor made = rank_ == 0 ? make_memory_file(name, bytes) : Descriptor{};
  Descriptor received = pass_descriptor(0, made.get());
  return SharedMemory::attach(std::move(rank_ == 0 ? made : received), bytes, use);
}

}  // namespace allfold::bootstrap
