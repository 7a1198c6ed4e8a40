// A seccomp filter for the test's own process.
#pragma once

#include <linux/seccomp.h>
#include <sys/syscall.h>

#include <cstdint>
#include <vector>

namespace allfold::test {

/// From now on the system answers these calls, by this thread and those it starts, with `action`.
void filter_system_calls(const std::vector<std::uint32_t>& numbers, std::uint32_t action);

/// Those that reach into other processes or the kernel, and that sandboxes often kill for.
std::vector<std::uint32_t> calls_that_sandboxes_forbid();

}  // namespace allfold::test
