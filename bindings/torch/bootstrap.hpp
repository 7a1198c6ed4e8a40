// How the ranks of a group find each other through PyTorch's store.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "operation.hpp"

namespace allfold::pytorch {

/// A communicator on the CPU. It needs only the store's `set`, `get` and `wait`, and is not misled
/// by what an earlier group, or an attempt that was killed, has left there.
Communicator join_through_store(c10d::Store& store, int rank, int size, Milliseconds timeout);

/// It opens no port if they are all on one host.
UniqueId new_id_for_ranks_of(const Communicator& comm);
/// That, the same on every rank.
UniqueId share_new_id(Communicator& comm);

}  // namespace allfold::pytorch
