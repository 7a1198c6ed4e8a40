#include "faults/sandbox.hpp"

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <sys/prctl.h>

#include <cstddef>

namespace allfold::test {

void filter_system_calls(const std::vector<std::uint32_t>& numbers, std::uint32_t action) {
  std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const std::uint32_t number : numbers) {
    rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1));
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  }
  rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

std::vector<std::uint32_t> calls_that_sandboxes_forbid() {
  return {SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace,         SYS_prctl,
          SYS_pidfd_open,       SYS_pidfd_getfd,       SYS_kcmp,           SYS_mbind,
          SYS_move_pages,       SYS_membarrier,        SYS_io_uring_setup, SYS_userfaultfd,
          SYS_perf_event_open};
}

}  // namespace allfold::test
