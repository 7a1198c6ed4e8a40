// Tells whether two processes share a loopback interface and abstract Unix sockets.
#pragma once

#include <cstdint>

namespace allfold::bootstrap {

/// Equal for processes in one network namespace of one running kernel. Never 0.
std::uint64_t machine_key();

/// Whether `key` is surely not this process's. Keys that were made without /proc prove nothing.
bool is_other_machine(std::uint64_t key);

}  // namespace allfold::bootstrap
