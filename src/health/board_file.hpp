// A process must keep a board's file open: its locks are on it, and `allfold status` finds it by
// its descriptor. So that a communicator costs no descriptor, boards share files. A process has one
// for its replicas, and one for each list of processes that are some communicator's ranks. Whoever
// can map a board is therefore one of its ranks, and a rank's lock stands for the same process in
// every board of the file.
#pragma once

#include <functional>
#include <memory>

#include "bootstrap/bootstrap.hpp"

namespace allfold::health {

/// Collective, on one host. Zeroed memory, as from `Bootstrap::share_memory`. Once it returns, no
/// thread of this process has a second descriptor of the file to close.
std::shared_ptr<bootstrap::SharedMemory> share_board_memory(bootstrap::Bootstrap& bootstrap,
                                                            std::size_t bytes);
std::shared_ptr<bootstrap::SharedMemory> make_replica_memory(std::size_t bytes);

/// Shows `look` each board of this release in the file, with all that follows it there.
void for_each_board(const bootstrap::SharedMemory& file,
                    const std::function<void(const bootstrap::SharedMemory&)>& look);

}  // namespace allfold::health
