#include "comm/launched.hpp"

#include "control/credentials.hpp"
#include "net/entry.hpp"
#include "net/secret_check.hpp"

namespace allfold::comm {
namespace {

void join_with_secret_check(Member& member, control::Place place,
                            const control::Credentials& credentials, const Settings& settings) {
  std::unique_ptr<net::SecretCheck> check = net::SecretCheck::start(credentials, place, settings);
  place.watch = [&] {
    if (check) check->advance();
  };
  place.on_meeting = [&] { check.reset(); };
  // Another rank's refusal may end this one's set-up at any moment, and the referee must know of
  // both.
  if (place.size > 1) check->advance();
  try {
    member.join(place);
  } catch (const TimeoutError& error) {
    if (!check) throw;
    throw TimeoutError(error.what() + check->suspicion(), error.ranks());
  }
}

}  // namespace

// The hub frees the id's name before any rank returns, so each call can use the same id.
std::function<void(Member&)> prepare_to_join(const control::Job& job, const Settings& settings) {
  const Launch& launch = job.launch;
  if (job.id) {
    control::check_id(*job.id);
    control::Place place{*job.id, launch.size, launch.rank};
    place.secret = control::digest_of_secret(*job.id, true);
    return [place](Member& member) { member.join(place); };
  }
  const std::optional head =
      job.spans_hosts ? std::optional{net::find_head(job, settings)} : std::nullopt;
  const control::Credentials credentials = control::credentials_for(job, head && head->port != 0);
  const control::Place place = head ? net::place_at(*head, credentials.id, launch)
                                    : control::Place{credentials.id, launch.size, launch.rank};
  return [=](Member& member) { join_with_secret_check(member, place, credentials, settings); };
}

}  // namespace allfold::comm
