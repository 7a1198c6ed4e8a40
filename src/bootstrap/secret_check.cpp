// One rank, the referee, listens. Each rank sends it a claim, which shows whether their secrets are
// equal and no more, and repeats that for as long as they are not.
//
// A caller with another secret may be a rank of this job that was started wrongly, or a stranger
// from a job with the same name. So the referee refuses the caller, but gives up itself only if
// such callers of its own user have claimed all the ranks that it lacks, and no rightful one
// follows. While two waiting callers claim one rank there are clearly two jobs, and it refuses
// nobody.
#include "bootstrap/secret_check.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "bootstrap/connection.hpp"
#include "bootstrap/key_file.hpp"
#include "bootstrap/link.hpp"
#include "bootstrap/server.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// The referee starts to listen after this too, by when most set-ups are over.
constexpr milliseconds claim_period{100};
/// How long a caller with another secret may wait for ranks of its own.
constexpr milliseconds time_until_refusal{500};
/// How long after the last such caller the referee waits for the rightful ranks.
constexpr milliseconds time_until_giving_up{2500};
/// After this, a connection is dropped, and a caller that has not claimed again counts as gone.
constexpr milliseconds claim_lifetime{1000};
constexpr std::size_t max_unheard_claims = 64;

struct Claim {
  Digest job;
  Digest proof;
  std::uint64_t nonce;
  std::uint32_t user;
  std::int32_t size;
  std::int32_t rank;
  std::uint32_t source;
};

enum class Finding : std::uint8_t { same, differs, refused };

/// Nobody vouches for the referee, so it sends no text for the user to read.
struct Ruling {
  Digest job;
  std::uint32_t finding;
  std::int32_t rank;
  std::uint64_t source;
};

template <class Body>
Message message_with(const Body& body) {
  const auto bytes = std::as_bytes(std::span{&body, 1});
  return Data{{bytes.begin(), bytes.end()}};
}

template <class Body>
std::optional<Body> body_in(const Message& message) {
  const auto* data = std::get_if<Data>(&message);
  if (data == nullptr || data->bytes.size() != sizeof(Body)) return std::nullopt;
  Body body;
  std::memcpy(&body, data->bytes.data(), sizeof body);
  return body;
}

struct Party {
  int rank;
  SecretSource source;
};

std::string format_secret(Party party) {
  const std::string key_file = concat("the key in ", key_file_name);
  const std::array names{"no ALLFOLD_SECRET", "ALLFOLD_SECRET", key_file.c_str()};
  return concat("rank ", party.rank, " has ", name_in(names, party.source));
}

std::string format_difference(Party one, Party other) {
  if (one.rank > other.rank) std::swap(one, other);
  std::string text = concat("their secrets differ (", format_secret(one), ", ",
                            format_secret(other), "); give every rank the same ALLFOLD_SECRET");
  if (one.source != SecretSource::key_file || other.source != SecretSource::key_file)
    return text + " (Open MPI passes it on with `mpirun -x ALLFOLD_SECRET`)";
  return concat(text, ", or copy one host's key to each other: `scp -p ", key_file_name,
                " HOST:.allfold/key`");
}

MismatchError secrets_differ(Party one, Party other) {
  std::vector ranks{std::min(one.rank, other.rank), std::max(one.rank, other.rank)};
  if (one.rank == other.rank) ranks.pop_back();
  const std::string message =
      concat("set-up: ", format_ranks(ranks), " cannot meet, as ", format_difference(one, other));
  return MismatchError(message, std::move(ranks));
}

/// What the referee knows of each rank.
class Claims {
 public:
  Claims(int size, int own_rank) : ranks_(size) { ranks_[own_rank].rightful = true; }

  Finding judge(const Claim& claim, bool same_secret) {
    Claimed& rank = ranks_[claim.rank];
    if (same_secret) {
      // Others may be just behind it, among them one whose number a stranger has claimed.
      if (!std::exchange(rank.rightful, true)) last_new_rank_ = Clock::now();
      return Finding::same;
    }
    const Clock::time_point now = Clock::now();
    if (!rank.is_waiting()) rank.first_heard = now;
    rank.last_heard = now;
    other_ = {claim.rank, static_cast<SecretSource>(claim.source)};
    if (rank.rightful) two_jobs_seen_ = now;
    const bool refuses = now - rank.first_heard >= time_until_refusal && !are_two_jobs();
    if (claim.user == geteuid()) {
      if (!std::exchange(rank.by_own_user, true)) last_new_rank_ = now;
      has_refused_own_user_ |= refuses;
    }
    return refuses ? Finding::refused : Finding::differs;
  }

  /// The last caller with another secret.
  [[nodiscard]] const std::optional<Party>& other() const { return other_; }

  [[nodiscard]] bool are_hopeless() const {
    const auto is_known = [](const Claimed& rank) { return rank.rightful != rank.by_own_user; };
    return has_refused_own_user_ && Clock::now() - last_new_rank_ >= time_until_giving_up &&
           std::ranges::all_of(ranks_, is_known);
  }

 private:
  struct Claimed {
    [[nodiscard]] bool is_waiting() const {
      return last_heard && Clock::now() - *last_heard < claim_lifetime;
    }

    bool rightful = false;
    /// The rest is about callers with another secret.
    bool by_own_user = false;
    Clock::time_point first_heard{};
    std::optional<Clock::time_point> last_heard{};
  };

  [[nodiscard]] bool are_two_jobs() const {
    return two_jobs_seen_ && Clock::now() - *two_jobs_seen_ < claim_lifetime;
  }

  std::vector<Claimed> ranks_;
  std::optional<Party> other_;
  bool has_refused_own_user_ = false;
  Clock::time_point last_new_rank_{};
  std::optional<Clock::time_point> two_jobs_seen_;
};

/// On one host, among the processes of one user.
class UnixTransport {
 public:
  using Line = Link;

  explicit UnixTransport(const UniqueId& id) : place_(socket_name(id)) {}

  bool listen() {
    if (!listener_) listener_ = Listener::open(place_);
    return listener_.has_value();
  }
  [[nodiscard]] Line accept() const { return of_own_user(listener_->accept()); }
  [[nodiscard]] std::vector<Line> dial() const {
    std::vector<Line> lines;
    lines.push_back(of_own_user(Line::connect(place_)));
    return lines;
  }
  /// Closes a line that has ended.
  static std::optional<Message> receive(Line& line) {
    auto delivery = line.receive();
    if (delivery && !delivery->message) line = {};
    return delivery ? std::move(delivery->message) : std::nullopt;
  }

 private:
  static Line of_own_user(Line line) {
    return line && line.peer_is_own_user() ? std::move(line) : Line{};
  }

  std::string place_;
  std::optional<Listener> listener_;
};

class TcpTransport {
 public:
  using Line = Connection;

  TcpTransport(const UniqueId& id, ServerAddress venue, bool loopback_only)
      : venue_(std::move(venue)), number_(port_for(id)), loopback_only_(loopback_only) {}

  bool listen() {
    if (!port_ && number_ != venue_.port) port_.emplace(number_, loopback_only_);
    return port_.has_value();
  }
  [[nodiscard]] Line accept() const { return port_->accept(); }
  [[nodiscard]] std::vector<Line> dial() const {
    std::vector<Line> lines;
    lines.reserve(venue_.addresses.size());
    for (const Address& address : venue_.addresses) lines.push_back(Line::open(address, number_));
    return lines;
  }
  static std::optional<Message> receive(Line& line) { return line.receive(); }

 private:
  ServerAddress venue_;
  std::uint16_t number_;
  bool loopback_only_;
  std::optional<Port> port_;
};

template <class Transport>
class SecretCheckOver final : public SecretCheck {
 public:
  template <class... Arguments>
  SecretCheckOver(const Credentials& credentials, const Rendezvous& place, bool may_referee,
                  const Arguments&... arguments)
      : transport_(credentials.public_id, arguments...),
        id_(credentials.id),
        job_(prove(credentials.public_id, "job", place.size)),
        size_(place.size),
        self_{place.rank, credentials.source},
        may_referee_(may_referee) {}

  void advance() override {
    // The port may be taken, or descriptors short. Set-up does not depend on this check.
    for (const auto step : {&SecretCheckOver::referee, &SecretCheckOver::claim}) {
      try {
        (this->*step)();
      } catch (const ResourceError&) {
      }
    }
  }

  [[nodiscard]] std::string suspicion() const override {
    if (!other_) return {};
    return concat("; a rank ", other_->rank,
                  " of this job or of one with the same name was there, ", "but ",
                  format_difference(self_, *other_));
  }

 private:
  using Line = typename Transport::Line;

  struct Caller {
    Line line;
    Clock::time_point accepted;
  };

  void referee() {
    if (!may_referee_ || Clock::now() < listens_from_ || !transport_.listen()) return;
    if (!claims_) claims_.emplace(size_, self_.rank);
    std::erase_if(callers_, [&](Caller& caller) {
      return hear(caller.line) || Clock::now() - caller.accepted > claim_lifetime;
    });
    for (int turn = 0; turn < size_ + std::ssize(callers_); ++turn) {
      Line line = transport_.accept();
      if (!line) break;
      if (hear(line)) continue;
      if (callers_.size() == max_unheard_claims) callers_.pop_front();
      callers_.push_back({std::move(line), Clock::now()});
    }
    if (claims_->other()) other_ = claims_->other();
    if (claims_->are_hopeless()) throw secrets_differ(self_, *other_);
  }

  /// True once the line has served its purpose.
  bool hear(Line& line) {
    const auto message = Transport::receive(line);
    if (!message) return !line;
    const auto claim = body_in<Claim>(*message);
    if (!claim || claim->job != job_ || claim->rank < 0 || claim->rank >= size_) return true;
    const Finding finding =
        claims_->judge(*claim, claim->proof == prove(id_, "claim", claim->nonce));
    line.send(message_with(Ruling{job_, static_cast<std::uint32_t>(finding), self_.rank,
                                  static_cast<std::uint64_t>(self_.source)}));
    return true;
  }

  void claim() {
    if (accepted_) return;
    const Clock::duration age = Clock::now() - last_claim_;
    std::erase_if(lines_, [&](Line& line) { return !line || heed(line) || age > claim_lifetime; });
    if (accepted_) lines_.clear();
    if (accepted_ || !lines_.empty() || age < claim_period) return;
    last_claim_ = Clock::now();
    lines_ = transport_.dial();
    const std::uint64_t nonce = random_word();
    const Claim own{job_,
                    prove(id_, "claim", nonce),
                    nonce,
                    geteuid(),
                    size_,
                    self_.rank,
                    static_cast<std::uint32_t>(self_.source)};
    for (Line& line : lines_) {
      if (line) line.send(message_with(own));
    }
  }

  /// True once the line has served its purpose.
  bool heed(Line& line) {
    const auto message = Transport::receive(line);
    if (!message) return !line;
    const auto ruling = body_in<Ruling>(*message);
    if (!ruling || ruling->job != job_ || ruling->rank < 0 || ruling->rank >= size_) return true;
    const auto finding = static_cast<Finding>(ruling->finding);
    accepted_ |= finding == Finding::same;
    if (finding == Finding::same) return true;
    other_ = {ruling->rank, static_cast<SecretSource>(ruling->source)};
    if (finding == Finding::refused) throw secrets_differ(self_, *other_);
    return true;
  }

  Transport transport_;
  UniqueId id_;
  /// Jobs of different sizes are different jobs.
  Digest job_;
  int size_;
  Party self_;
  bool may_referee_;
  Clock::time_point listens_from_ = Clock::now() + claim_period;
  Clock::time_point last_claim_{};
  bool accepted_ = false;
  std::optional<Party> other_;
  std::vector<Line> lines_;
  /// The referee's.
  std::optional<Claims> claims_;
  std::deque<Caller> callers_;
};

}  // namespace

std::unique_ptr<SecretCheck> SecretCheck::start(const Credentials& credentials,
                                                const Rendezvous& place, const Settings& settings) {
  if (!place.spans_hosts)
    return std::make_unique<SecretCheckOver<UnixTransport>>(credentials, place, place.rank == 0);
  return std::make_unique<SecretCheckOver<TcpTransport>>(
      credentials, place, place.serves, server_address_of(place.id), is_loopback_only(settings));
}

}  // namespace allfold::bootstrap
