// The old ranks' side of `grow`. The new ranks make an ordinary set-up.
//
// The old ranks bootstrap once more among themselves, and stay connected while the new communicator
// is set up. That way they agree on the id and the size, and all hear at once if one of them fails
// or dies. The old communicator carries none of this, and so outlives a failure.
#include <algorithm>
#include <bit>

#include "comm/state.hpp"
#include "core/failure.hpp"

namespace allfold::comm {
namespace {

/// What an old rank passed to `grow`.
struct GrowArguments {
  /// Masked.
  UniqueId id;
  std::int32_t has_id;
  std::int32_t size;
};

/// Its own inverse. An id is a secret, and traffic between hosts is not encrypted.
UniqueId masked(const UniqueId& id, const bootstrap::Bootstrap& old_ranks, int rank) {
  constexpr std::size_t count = sizeof(UniqueId) / sizeof(bootstrap::Digest);
  auto blocks = std::bit_cast<std::array<bootstrap::Digest, count>>(id);
  for (std::size_t index = 0; index < count; ++index) {
    const bootstrap::Digest mask = bootstrap::prove(old_ranks.id(), concat("grow ", rank), index);
    blocks[index] = {blocks[index][0] ^ mask[0], blocks[index][1] ^ mask[1]};
  }
  return std::bit_cast<UniqueId>(blocks);
}

/// Collective. Every rank returns the same id, or throws the same error.
UniqueId agree_on_arguments(bootstrap::Bootstrap& old_ranks, int size,
                            const std::optional<UniqueId>& id) {
  const std::vector<GrowArguments> all = old_ranks.all_gather(
      GrowArguments{id ? masked(*id, old_ranks, old_ranks.rank()) : UniqueId{}, id ? 1 : 0, size});
  const auto id_of = [&](int rank) { return masked(all[rank].id, old_ranks, rank); };
  int first = -1;
  for (int rank = 0; rank < old_ranks.size(); ++rank) {
    if (all[rank].size != all[0].size) {
      throw MismatchError(concat("grow: rank 0 passed size ", all[0].size, ", rank ", rank,
                                 " passed size ", all[rank].size),
                          {0, rank});
    }
    if (all[rank].has_id == 0) continue;
    if (first < 0) first = rank;
    if (id_of(rank) != id_of(first)) {
      throw MismatchError(concat("grow: rank ", first, " and rank ", rank, " passed different ids"),
                          {first, rank});
    }
  }
  if (first < 0) throw InvalidArgumentError("grow: no old rank passed an id, but one must pass it");
  return id_of(first);
}

}  // namespace

void CommunicatorState::join_as_old_rank_of(CommunicatorState& parent, int size,
                                            const std::optional<UniqueId>& id) try {
  const CallLock call_lock(parent);
  descend_from(parent, "");
  retry_check_ = parent.retry_check_;
  parent.drain();
  parent.monitor_->throw_if_failed();

  std::exception_ptr failure;
  const auto take_steps = [&](const bootstrap::Rendezvous& rendezvous,
                              const bootstrap::Watch& watch) {
    // The new communicator's deadline comes first, and so does its warning.
    const Seconds limit = parent.monitor_->timeout() + *options_.timeout + Seconds{1};
    bootstrap::Bootstrap old_ranks(rendezvous, std::min(limit, Seconds::max()), watch, settings_);
    try {
      old_ranks.run([&] {
        const UniqueId agreed = agree_on_arguments(old_ranks, size, id);
        set_up(
            bootstrap::rendezvous_for(agreed, size, parent.rank_), [&] { old_ranks.check(); },
            nullptr);
        old_ranks.finish();
      });
    } catch (...) {
      failure = std::current_exception();
    }
  };
  const auto watch = [&] {
    parent.monitor_->throw_if_failed();
    throw_if_aborted(0);
  };
  const Call call{.kind = CallKind::grow, .signature = Signature::of(CallKind::grow)};
  try {
    const std::uint64_t number = parent.monitor_->record(call.signature);
    parent.backend_->split({parent.id_, {number, 0, call.signature}, 0, 0, watch, take_steps});
  } catch (...) {
    parent.progress_.fail(call);
    parent.backend_->notice_failure();
    throw;
  }
  parent.progress_.finish(call);
  if (failure) std::rethrow_exception(failure);
  open();
} catch (...) {
  // The new ranks may be waiting for old ones that never got as far as the id.
  if (id) id->withdraw();
  throw;
}

}  // namespace allfold::comm
