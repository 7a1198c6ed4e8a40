// A rank that found the hub already there.
#include <algorithm>

#include "bootstrap/star.hpp"
#include "core/signature.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// How long a rank whose time is up waits for the hub to say who is missing.
constexpr Seconds answer_time{0.5};
/// The same for a rank that only warns, and so is in no hurry.
constexpr Seconds time_before_blaming_hub{5};

/// Nothing if the seat's time and `grace` pass first. `hub` is its rank, or -1 before admission.
std::optional<Delivery> await_delivery(Seat& seat, const Link& link, int hub = -1,
                                       Seconds grace = {}) {
  // Set once the warning is due, and the hub has been asked whom it should name.
  std::optional<Clock::time_point> asked_at;
  for (;;) {
    if (auto delivery = link.receive()) {
      const auto* late = delivery->as<Late>();
      if (late == nullptr || hub < 0) return delivery;
      seat.warning->print(late->ranks);
    }
    if (seat.overdue(grace)) return std::nullopt;
    if (seat.warning->is_due() && !asked_at) {
      asked_at = Clock::now();
      if (hub >= 0) link.send(Late{});
    }
    if (asked_at && Clock::now() - *asked_at > time_before_blaming_hub)
      seat.warning->print(hub < 0 ? "the first rank to arrive" : concat("rank ", hub));
    pollfd event{link.fd(), POLLIN, 0};
    seat.wait({&event, 1});
  }
}

class Spoke final : public Star {
 public:
  Spoke(Seat& seat, Link link, int hub) : seat_(seat), link_(std::move(link)), hub_(hub) {}

  Descriptor exchange(std::span<const std::byte> mine, std::span<std::byte> all,
                      Parcel parcel) override {
    seat_.send(link_, hub_, Data{{mine.begin(), mine.end()}}, parcel.fd);
    Descriptor received;
    while (!all.empty()) {
      Delivery delivery = next();
      if (const auto* failure = delivery.as<Failure>()) failure->error.raise();
      const auto* data = delivery.as<Data>();
      if (data == nullptr || data->bytes.size() > all.size()) throw lost_in_set_up(hub_);
      std::ranges::copy(data->bytes, all.begin());
      all = all.subspan(data->bytes.size());
      if (delivery.file) received = std::move(delivery.file);
    }
    return received;
  }

  void fail(const Error& error) override { link_.send(Failure{error}); }

 private:
  Delivery next() {
    auto delivery = await_delivery(seat_, link_, hub_);
    if (!delivery) {
      link_.send(Overdue{seat_.timeout.count()});
      delivery = await_delivery(seat_, link_, hub_, answer_time);
    }
    if (!delivery) throw late_for_set_up({hub_}, seat_.timeout);
    return std::move(*delivery);
  }

  Seat& seat_;
  Link link_;
  int hub_;
};

}  // namespace

std::unique_ptr<Star> join_hub(Seat& seat, Link link) {
  if (!seat.trusts(link)) return nullptr;
  const auto first = await_delivery(seat, link);
  const auto* challenge = first ? first->as<Challenge>() : nullptr;
  if (challenge == nullptr) return nullptr;

  const std::uint64_t nonce = random_word();
  link.send(Hello{prove(seat.id, "member", challenge->nonce), nonce, protocol_version, seat.size,
                  seat.rank});
  const auto second = await_delivery(seat, link);
  const auto* admission = second ? second->as<Admission>() : nullptr;
  if (admission == nullptr || admission->proof != prove(seat.id, "hub", nonce)) return nullptr;
  if (admission->hub_rank < 0 || admission->hub_rank >= max_ranks) return nullptr;
  return std::make_unique<Spoke>(seat, std::move(link), static_cast<int>(admission->hub_rank));
}

}  // namespace allfold::bootstrap
