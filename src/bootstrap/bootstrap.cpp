#include "bootstrap/bootstrap.hpp"

#include <algorithm>

#include "bootstrap/star.hpp"
#include "core/failure.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

std::unique_ptr<Star> find_star(Seat& seat) {
  const std::string place = socket_name(seat.id);
  while (!seat.overdue()) {
    if (Link link = Link::connect(place)) {
      if (auto star = join_hub(seat, std::move(link))) return star;
    } else if (auto listener = Listener::open(place)) {
      return become_hub(seat, std::move(*listener));
    }
    if (seat.warning->is_due(Seconds{1})) seat.warning->print("the first rank to arrive");
    seat.wait({}, std::chrono::milliseconds{1});
  }
  std::vector<int> others;
  for (int rank = 0; rank < seat.size; ++rank) {
    if (rank != seat.rank) others.push_back(rank);
  }
  const std::string message = concat("set-up: no answer within ", seat.timeout.count(), " s from ",
                                     format_ranks(others), "; the first to arrive may be stopped");
  throw TimeoutError(message, std::move(others));
}

}  // namespace

Bootstrap::Bootstrap(const UniqueId& id, int size, int rank, Seconds timeout,
                     std::function<void()> watch, std::shared_ptr<LateWarning> warning)
    : size_(size),
      rank_(rank),
      seat_(std::make_unique<Seat>(id, size, rank, timeout, std::move(watch), std::move(warning))) {
  if (size > 1) star_ = find_star(*seat_);
  try {
    processes_ = all_gather(process_token());
  } catch (...) {
    fail(as_seen_by_peers(std::current_exception(), rank));
    throw;
  }
}

Bootstrap::~Bootstrap() = default;

void Bootstrap::all_gather_bytes(std::span<const std::byte> mine, std::span<std::byte> all) {
  if (star_) {
    star_->exchange(mine, all, {});
  } else {
    std::ranges::copy(mine, all.begin());
  }
}

Descriptor Bootstrap::pass_descriptor(int from, int fd) {
  if (!star_) return {};
  const std::byte mine{};
  std::vector<std::byte> all(size_);
  Descriptor received = star_->exchange({&mine, 1}, all, {from, from == rank_ ? fd : -1});
  if (from != rank_ && !received) throw lost_in_set_up(from);
  return received;
}

void Bootstrap::share_descriptors(int fd, const std::function<void(int, Descriptor)>& take) {
  if (std::ranges::count(processes_, processes_[rank_]) == size_) return;
  const auto offered = all_gather<std::uint8_t>(fd >= 0);
  // One at a time: the kernel limits the descriptors that a user has in flight.
  for (int from = 0; from < size_; ++from) {
    if (offered[from] == 0) continue;
    Descriptor received = pass_descriptor(from, fd);
    if (processes_[from] != processes_[rank_]) take(from, std::move(received));
  }
}

std::shared_ptr<SharedMemory> Bootstrap::share_memory(const char* name, std::size_t bytes) {
  std::shared_ptr<SharedMemory> memory;
  if (rank_ == 0) memory = SharedMemory::attach(make_memory_file(name, bytes), bytes);
  Descriptor received = pass_descriptor(0, memory ? memory->fd() : -1);
  if (!memory) memory = SharedMemory::attach(std::move(received), bytes);
  return memory;
}

void Bootstrap::fail(const Error& error) noexcept {
  try {
    if (star_) star_->fail(error);
  } catch (const std::exception&) {
    // The others will see this rank hang up, and name it.
  }
}

}  // namespace allfold::bootstrap
