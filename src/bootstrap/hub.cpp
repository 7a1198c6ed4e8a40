// The rank that arrived first: it admits the others and relays every step.
#include <algorithm>
#include <deque>

#include "bootstrap/star.hpp"
#include "core/failure.hpp"
#include "core/signature.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// Connections that have not proved themselves, beyond one for each rank. The oldest gives way.
constexpr std::size_t max_strangers = 32;
/// How long the hub, once it knows that set-up must fail, waits for more ranks to tell.
constexpr std::chrono::milliseconds last_call{500};

class Hub final : public Star {
 public:
  explicit Hub(Seat& seat) : seat_(seat), members_(seat.size), expected_(seat.size) {}

  void admit_all(const Listener& listener) {
    const auto is_absent = [&](int rank) { return !members_[rank].link; };
    while (arrived_ < expected_ && !(conflict_ && Clock::now() >= closing_time_)) {
      std::vector<pollfd> door{{listener.fd(), POLLIN, 0}};
      for (const Newcomer& visitor : visitors_) door.push_back({visitor.link.fd(), POLLIN, 0});
      hear_members(others_where(is_absent), door);
      greet(listener);
      for (Newcomer& visitor : visitors_) hear(visitor);
      std::erase_if(visitors_, [](const Newcomer& visitor) { return !visitor.link; });
    }
    if (conflict_) conflict_->raise();
    visitors_.clear();
  }

  Descriptor exchange(std::span<const std::byte> mine, std::span<std::byte> all,
                      Parcel parcel) override {
    const auto is_silent = [&](int rank) { return !members_[rank].record; };
    for (auto silent = others_where(is_silent); !silent.empty(); silent = others_where(is_silent)) {
      hear_members(silent, {});
    }
    Descriptor received;
    for (int rank = 0; rank < seat_.size; ++rank) {
      std::span<const std::byte> bytes = mine;
      auto record = std::exchange(members_[rank].record, std::nullopt);
      if (record) bytes = record->as<Data>()->bytes;
      if (bytes.size() != mine.size()) throw lost_in_set_up(rank);
      std::ranges::copy(bytes, all.begin() + rank * mine.size());
      if (record && rank == parcel.from) received = std::move(record->file);
    }
    const int file = received ? received.get() : parcel.fd;
    for (const int rank : others_where([](int) { return true; })) {
      send_records(rank, all, rank == parcel.from ? -1 : file);
    }
    return received;
  }

  void fail(const Error& error) override {
    for (const Member& member : members_) {
      if (member.link) member.link.send(Failure{error});
    }
  }

 private:
  struct Member {
    Link link;
    /// Its part in the current step.
    std::optional<Delivery> record;
  };

  struct Newcomer {
    Link link;
    std::uint64_t nonce;
  };

  template <class Predicate>
  [[nodiscard]] std::vector<int> others_where(Predicate holds) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < seat_.size; ++rank) {
      if (rank != seat_.rank && holds(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Waits a little, on `events` too, and takes what has come. A timeout is blamed on `awaited`.
  void hear_members(const std::vector<int>& awaited, std::vector<pollfd> events) {
    if (seat_.overdue()) give_up(late_for_set_up(awaited, seat_.timeout));
    if (seat_.warning->is_due()) seat_.warning->print(awaited);
    const std::size_t first = events.size();
    // poll refuses more entries than the process may have descriptors.
    const std::vector<int> present = others_where([&](int rank) { return !!members_[rank].link; });
    for (const int rank : present) events.push_back({members_[rank].link.fd(), POLLIN, 0});
    seat_.wait(events);
    for (std::size_t i = 0; i < present.size(); ++i) {
      if (events[first + i].revents != 0) hear_member(present[i], awaited);
    }
  }

  void hear_member(int rank, const std::vector<int>& awaited) {
    Member& member = members_[rank];
    auto delivery = member.link.receive();
    if (!delivery) return;
    if (const auto* failure = delivery->as<Failure>()) give_up(failure->error);
    if (const auto* overdue = delivery->as<Overdue>()) {
      // If this step has just found its last rank, the sender is about to hear so.
      if (!awaited.empty() && awaited != std::vector{rank}) {
        give_up(late_for_set_up(awaited, Seconds{overdue->seconds}));
      }
      return;
    }
    if (delivery->as<Late>() != nullptr) {
      if (std::ranges::count(awaited, rank) == 0) member.link.send(Late{awaited});
      return;
    }
    if (delivery->as<Data>() == nullptr || member.record) give_up(lost_in_set_up(rank));
    member.record = std::move(delivery);
  }

  [[noreturn]] void give_up(const Error& error) const { (conflict_ ? *conflict_ : error).raise(); }

  void greet(const Listener& listener) {
    for (int i = 0; i < seat_.size; ++i) {
      Newcomer visitor{listener.accept(), random_word()};
      if (!visitor.link) return;
      if (!seat_.trusts(visitor.link) || !visitor.link.send(Challenge{visitor.nonce})) continue;
      if (visitors_.size() >= seat_.size + max_strangers) visitors_.pop_front();
      visitors_.push_back(std::move(visitor));
    }
  }

  /// Once the visitor has spoken, its link is admitted or closed.
  void hear(Newcomer& visitor) {
    const auto delivery = visitor.link.receive();
    if (!delivery) return;
    Link link = std::exchange(visitor.link, {});
    const auto* hello = delivery->as<Hello>();
    if (hello == nullptr || hello->proof != prove(seat_.id, "member", visitor.nonce)) return;
    if (hello->rank < 0 || hello->rank >= hello->size || hello->size > max_ranks) return;

    link.send(Admission{prove(seat_.id, "hub", hello->nonce), seat_.rank});
    ++arrived_;
    expected_ = std::max(expected_, hello->size);
    const std::optional<Error> conflict = conflict_with(*hello);
    if (!conflict) {
      members_[hello->rank].link = std::move(link);
      return;
    }
    // Kept only to be told.
    members_.push_back({std::move(link), std::nullopt});
    if (conflict_) return;
    conflict_ = conflict;
    closing_time_ = Clock::now() + last_call;
  }

  [[nodiscard]] std::optional<Error> conflict_with(const Hello& hello) const {
    const auto differ = [&](const char* what, std::uint64_t mine, std::uint64_t theirs) {
      std::vector<int> ranks{std::min(seat_.rank, hello.rank), std::max(seat_.rank, hello.rank)};
      if (seat_.rank == hello.rank) ranks.pop_back();
      return MismatchError(
          concat("set-up: rank ", seat_.rank, what, mine, ", rank ", hello.rank, what, theirs),
          ranks);
    };
    if (hello.version != protocol_version) {
      return differ(" runs an Allfold with protocol ", protocol_version, hello.version);
    }
    if (hello.size != seat_.size) return differ(" passed size ", seat_.size, hello.size);
    if (hello.rank == seat_.rank || members_[hello.rank].link) {
      return MismatchError(concat("set-up: two callers claim to be rank ", hello.rank),
                           {hello.rank});
    }
    return std::nullopt;
  }

  void send_records(int rank, std::span<const std::byte> records, int file) {
    while (!records.empty()) {
      const auto run = records.first(std::min(records.size(), max_data_bytes));
      seat_.send(members_[rank].link, rank, Data{{run.begin(), run.end()}},
                 std::exchange(file, -1));
      records = records.subspan(run.size());
    }
  }

  Seat& seat_;
  std::vector<Member> members_;
  std::deque<Newcomer> visitors_;
  int arrived_ = 1;
  int expected_;
  std::optional<Error> conflict_;
  Clock::time_point closing_time_;
};

}  // namespace

std::unique_ptr<Star> become_hub(Seat& seat, Listener listener) {
  auto hub = std::make_unique<Hub>(seat);
  try {
    // The name is free again before any rank returns, so the id can be used for a retry.
    const Listener door = std::move(listener);
    hub->admit_all(door);
  } catch (...) {
    hub->fail(as_seen_by_peers(std::current_exception(), seat.rank));
    throw;
  }
  return hub;
}

}  // namespace allfold::bootstrap
