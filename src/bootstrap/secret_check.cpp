// One rank listens. Each rank sends it a proof, which shows whether their secrets are equal and no
// more, and repeats that for as long as they are not.
//
// A sender with another secret may be a rank of this job that was started wrongly, or a stranger
// from a job with the same name. So the listening rank refuses the sender, but gives up itself only
// if such senders of its own user stand for all the ranks that it lacks, and none with the right
// secret follows. While two senders wait as the same rank there are clearly two jobs, and it
// refuses nobody.
#include "bootstrap/secret_check.hpp"

#include <unistd.h>

#include <algorithm>

#include "bootstrap/devices.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// The listening starts after this too, by when most set-ups are over.
constexpr milliseconds proof_period{100};
/// How long a sender with another secret may wait for ranks of its own.
constexpr milliseconds time_until_refusal{500};
/// How long after the last such sender the listening rank waits for the right ones.
constexpr milliseconds time_until_giving_up{2500};
/// After this, a connection is dropped, and a sender that has not sent again counts as gone.
constexpr milliseconds proof_lifetime{1000};
constexpr std::size_t max_unanswered = 64;

bool is_recent(const std::optional<Clock::time_point>& time) {
  return time && Clock::now() - *time < proof_lifetime;
}

std::string format_secret(SecretHolder holder) {
  const std::string key_file = concat("the key in ", key_file_name);
  const std::array names{"no ALLFOLD_SECRET", "ALLFOLD_SECRET", key_file.c_str()};
  return concat("rank ", holder.rank, " has ", name_in(names, holder.source));
}

std::string format_difference(SecretHolder one, SecretHolder other) {
  if (one.rank > other.rank) std::swap(one, other);
  std::string text = concat("their secrets differ (", format_secret(one), ", ",
                            format_secret(other), "); give every rank the same ALLFOLD_SECRET");
  if (one.source != SecretSource::key_file || other.source != SecretSource::key_file)
    return text + " (Open MPI passes it on with `mpirun -x ALLFOLD_SECRET`)";
  return concat(text, ", or copy one host's key to each other: `scp -p ", key_file_name,
                " HOST:.allfold/key`");
}

MismatchError secrets_differ(SecretHolder one, SecretHolder other) {
  std::vector ranks{std::min(one.rank, other.rank), std::max(one.rank, other.rank)};
  if (one.rank == other.rank) ranks.pop_back();
  const std::string message = concat("set-up: ", format_ranks(ranks), " cannot connect, as ",
                                     format_difference(one, other));
  return MismatchError(message, std::move(ranks));
}

}  // namespace

SecretCheck::SecretCheck(const Rendezvous& rendezvous, const Settings& settings)
    : id_(rendezvous.id),
      job_(prove(*rendezvous.public_id, "job", rendezvous.size)),
      size_(rendezvous.size),
      self_{rendezvous.rank, rendezvous.secret_source},
      listens_from_(Clock::now() + proof_period),
      ranks_(size_) {
  ranks_[self_.rank].had_same_secret = true;
  if (!rendezvous.spans_hosts) {
    const SocketAddress address = addresses_.emplace_back(local_address_of(*rendezvous.public_id));
    if (self_.rank == 0) open_socket_ = [=] { return std::make_unique<ListeningSocket>(address); };
    return;
  }
  const ServerAddress server = server_address_of(id_);
  const std::uint16_t port = port_for(*rendezvous.public_id);
  for (const Address& address : server.addresses) addresses_.emplace_back(address, port);
  if (!rendezvous.serves || port == server.port) return;
  open_socket_ = [port, loopback_only = is_loopback_only(settings)] {
    return std::make_unique<ListeningSocket>(port, loopback_only);
  };
}

void SecretCheck::advance() {
  for (const auto step : {&SecretCheck::listen, &SecretCheck::send_proof}) {
    try {
      (this->*step)();
    } catch (const ResourceError&) {
      // The port may be taken, or descriptors short. Set-up does not depend on this check.
    }
  }
}

std::string SecretCheck::suspicion() const {
  if (!other_) return {};
  return concat("; a rank ", other_->rank, " of this job or of one with the same name was there, ",
                "but ", format_difference(self_, *other_));
}

void SecretCheck::send_proof() {
  if (is_accepted_) return;
  const Clock::duration age = Clock::now() - last_proof_;
  for (Connection& connection : asking_) read_answer(connection);
  std::erase_if(asking_, [&](const Connection& connection) {
    return !connection || is_accepted_ || age > proof_lifetime;
  });
  if (is_accepted_ || !asking_.empty() || age < proof_period) return;
  last_proof_ = Clock::now();
  const std::uint64_t nonce = random_word();
  const SecretProof proof{job_,       prove(id_, "same secret", nonce),        nonce, geteuid(),
                          self_.rank, static_cast<std::uint32_t>(self_.source)};
  for (const SocketAddress& address : addresses_)
    asking_.emplace_back(Connection::open(address)).send(proof);
}

/// Closes the connection once anything has come.
void SecretCheck::read_answer(Connection& connection) {
  const auto message = connection.receive();
  if (!message) return;
  connection = {};
  const auto* answer = std::get_if<SecretAnswer>(&*message);
  if (answer == nullptr || answer->job != job_ || answer->rank < 0 || answer->rank >= size_) return;
  is_accepted_ |= answer->is_same != 0;
  if (answer->is_same != 0) return;
  other_ = {answer->rank, static_cast<SecretSource>(answer->source)};
  if (answer->is_refused != 0) throw secrets_differ(self_, *other_);
}

void SecretCheck::listen() {
  if (!open_socket_ || Clock::now() < listens_from_) return;
  if (!socket_ || !*socket_) socket_ = open_socket_();
  if (!*socket_) return;
  for (auto& [connection, accepted] : unanswered_) answer(connection);
  std::erase_if(unanswered_,
                [](const auto& each) { return !each.first || !is_recent(each.second); });
  for (int turn = 0; turn < size_ + std::ssize(unanswered_); ++turn) {
    Connection connection = socket_->accept();
    if (!connection) break;
    answer(connection);
    if (!connection) continue;
    if (unanswered_.size() == max_unanswered) unanswered_.pop_front();
    unanswered_.emplace_back(std::move(connection), Clock::now());
  }
  if (is_hopeless()) throw secrets_differ(self_, *other_);
}

/// Closes the connection once anything has come.
void SecretCheck::answer(Connection& connection) {
  const auto message = connection.receive();
  if (!message) return;
  Connection sender = std::exchange(connection, {});
  const auto* proof = std::get_if<SecretProof>(&*message);
  if (proof == nullptr || proof->job != job_ || proof->rank < 0 || proof->rank >= size_) return;
  const bool is_same = proof->proof == prove(id_, "same secret", proof->nonce);
  if (!is_same) {
    note_other_secret(*proof);
  } else if (!std::exchange(ranks_[proof->rank].had_same_secret, true)) {
    // Others may be just behind it, among them one whose number a stranger has used.
    last_new_rank_ = Clock::now();
  }
  const bool refuses = !is_same && !is_recent(two_jobs_seen_) &&
                       Clock::now() - ranks_[proof->rank].first_heard >= time_until_refusal;
  has_refused_own_user_ |= refuses && proof->user == geteuid();
  sender.send(SecretAnswer{job_, is_same ? 1U : 0U, refuses ? 1U : 0U, self_.rank,
                           static_cast<std::uint32_t>(self_.source)});
}

void SecretCheck::note_other_secret(const SecretProof& proof) {
  ProofsOfRank& rank = ranks_[proof.rank];
  const Clock::time_point now = Clock::now();
  if (!is_recent(rank.last_heard)) rank.first_heard = now;
  rank.last_heard = now;
  other_ = {proof.rank, static_cast<SecretSource>(proof.source)};
  if (rank.had_same_secret) two_jobs_seen_ = now;
  if (proof.user == geteuid() && !std::exchange(rank.was_own_user, true)) last_new_rank_ = now;
}

bool SecretCheck::is_hopeless() const {
  const auto is_known = [](const ProofsOfRank& rank) {
    return rank.had_same_secret != rank.was_own_user;
  };
  return has_refused_own_user_ && Clock::now() - last_new_rank_ >= time_until_giving_up &&
         std::ranges::all_of(ranks_, is_known);
}

}  // namespace allfold::bootstrap
