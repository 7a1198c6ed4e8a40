// Rank 0 writes its id under one key, and rewrites it with a new count for as long as it waits. The
// others try whatever id they find. They start again if another takes its place, and believe a
// failure only of an id whose count they have seen to change.
#include "bootstrap.hpp"

#include <algorithm>
#include <future>
#include <thread>

#include "allfold/group.hpp"

namespace allfold::pytorch {
namespace {

const std::string id_key = "allfold/id";
/// In place of the count, once rank 0's set-up has ended.
const std::string ended = "ended";

struct PublishedId {
  std::string id;
  std::string count;

  bool operator==(const PublishedId&) const = default;
};

void announce(c10d::Store& store, const PublishedId& announcement) {
  store.set(id_key, c10::str(announcement.id, " ", announcement.count));
}

PublishedId read_announcement(c10d::Store& store) {
  const std::string text = store.get_to_str(id_key);
  const std::size_t space = std::min(text.find(' '), text.size());
  return {text.substr(0, space), text.substr(std::min(space + 1, text.size()))};
}

/// A long wait asks less of the store.
Clock::duration poll_period(Clock::time_point since) {
  return std::clamp<Clock::duration>((Clock::now() - since) / 8, Milliseconds{2},
                                     Milliseconds{400});
}

/// Sets a communicator up on another thread, and gives up if `poll` returns false or throws.
Communicator join_while(const std::function<bool()>& poll, int rank, int size, const UniqueId& id,
                        Milliseconds timeout) {
  Communicator comm;
  std::promise<void> begun;
  std::future<void> set_up = std::async(std::launch::async, [&] {
    allfold::group([&] {
      comm = Communicator(size, rank, id, {Device::cpu(), timeout});
      begun.set_value();
    });
  });
  const std::future<void> has_begun = begun.get_future();
  const auto give_up = [&] {
    while (has_begun.wait_for(Milliseconds{1}) != std::future_status::ready) {
      if (set_up.wait_for(Milliseconds{0}) == std::future_status::ready) return;
    }
    comm.abort();
  };
  constexpr Milliseconds usual_set_up{20};
  const Clock::time_point start = Clock::now();
  while (set_up.wait_for(usual_set_up + poll_period(start)) != std::future_status::ready) {
    try {
      if (poll()) continue;
    } catch (...) {
      give_up();
      throw;
    }
    give_up();
    break;
  }
  set_up.get();
  return comm;
}

Communicator join_as_first(c10d::Store& store, int size, Milliseconds timeout) {
  const UniqueId id = UniqueId::generate();
  std::uint64_t count = 0;
  const auto announce_again = [&] {
    announce(store, {id.hex(), std::to_string(++count)});
    return true;
  };
  try {
    announce_again();
    Communicator comm = join_while(announce_again, 0, size, id, timeout);
    announce(store, {id.hex(), ended});
    return comm;
  } catch (const Error&) {
    id.withdraw();
    announce(store, {id.hex(), ended});
    throw;
  } catch (...) {
    id.withdraw();
    throw;
  }
}

Communicator join_as_other(c10d::Store& store, int rank, int size, Milliseconds timeout) {
  const Clock::time_point start = Clock::now();
  const auto is_late = [&] { return Seconds{Clock::now() - start} >= Seconds{timeout}; };
  std::exception_ptr failure = std::make_exception_ptr(TimeoutError(
      c10::str("set-up: rank 0 did not arrive within ", Seconds{timeout}.count(), " s"), {0}));
  try {
    store.wait({id_key}, timeout);
  } catch (const std::exception&) {
    if (!is_late()) throw;
    std::rethrow_exception(failure);
  }
  for (PublishedId seen = read_announcement(store);;) {
    const PublishedId tried = seen;
    const auto is_current = [&] { return (seen = read_announcement(store)).id == tried.id; };
    try {
      if (tried.count != ended)
        return join_while(is_current, rank, size, UniqueId::from_hex(tried.id), timeout);
    } catch (const Error&) {
      if (seen.id == tried.id) failure = std::current_exception();
    }
    while (seen == tried) {
      if (is_late()) std::rethrow_exception(failure);
      std::this_thread::sleep_for(poll_period(start));
      seen = read_announcement(store);
    }
    if (seen.id == tried.id) std::rethrow_exception(failure);
  }
}

}  // namespace

Communicator join_through_store(c10d::Store& store, int rank, int size, Milliseconds timeout) {
  // The communicator refuses a rank that is out of range, with no need for the store.
  if (size <= 1 || rank < 0 || rank >= size)
    return {size, rank, UniqueId::generate_local(), {Device::cpu(), timeout}};
  return rank == 0 ? join_as_first(store, size, timeout)
                   : join_as_other(store, rank, size, timeout);
}

UniqueId new_id_for_ranks_of(const Communicator& comm) {
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (comm.host_of(rank) != 0) return UniqueId::generate();
  }
  return UniqueId::generate_local();
}

UniqueId share_new_id(Communicator& comm) {
  UniqueId id = comm.rank() == 0 ? new_id_for_ranks_of(comm) : UniqueId{};
  comm.broadcast({id.bytes.data(), id.bytes.size(), DataType::uint8}, 0);
  return id;
}

}  // namespace allfold::pytorch
