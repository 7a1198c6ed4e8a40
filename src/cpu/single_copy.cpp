#include "cpu/single_copy.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>

#include "util/posix.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::cpu {
namespace {

/// 0 if it cannot be told.
std::uint64_t own_pid_namespace() {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

/// True also if it cannot be told. A filter may forbid `prctl` too, so this asks /proc.
bool has_seccomp_filter() {
  const StandardDescriptorGuard guard;
  const Descriptor file{open("/proc/thread-self/status", O_RDONLY | O_CLOEXEC)};
  std::string status;
  std::array<char, 4096> block{};
  for (ssize_t bytes = 0; file && (bytes = read(file.get(), block.data(), block.size())) > 0;)
    status.append(block.data(), bytes);
  return status.find("\nSeccomp:\t0\n") == status.npos;
}

}  // namespace

SingleCopy::SingleCopy(bootstrap::Bootstrap& bootstrap, const health::Team& team, bool is_allowed,
                       bool is_forced)
    : team_(team) {
  const bool filtered = is_allowed && has_seccomp_filter();
  trusts_filter_ = filtered && is_forced;
  const bool tries = is_allowed && (!filtered || trusts_filter_);
  const PeerProcess own{tries ? own_pid_namespace() : 0, getpid(),
                        reinterpret_cast<std::uint64_t>(&detail::process_token)};
  processes_ = bootstrap.all_gather(own);
  const auto neighbours =
      std::ranges::count(processes_, own.pid_namespace, &PeerProcess::pid_namespace);
  if (own.pid_namespace == 0 || neighbours != team.size()) {
    processes_.clear();
    return;
  }
  // Each rank tries the next. If another refuses it later, that one stages its data.
  const std::uint8_t reads_next = read_from((team.rank() + 1) % team.size(), 0, nullptr, 0) ? 1 : 0;
  offers_ = std::ranges::count(bootstrap.all_gather(reads_next), 0) == 0;
}

bool SingleCopy::read_from(int rank, std::uint64_t address, std::byte* to,
                           std::size_t bytes) const {
  // Any thread may have been given a filter since set-up, and /proc is too slow to ask each time.
  if (processes_.empty() || (!trusts_filter_ && prctl(PR_GET_SECCOMP) != 0)) return false;
  const auto [pid_namespace, pid, token_address] = processes_[rank];
  std::uint64_t token = 0;
  const std::array here{iovec{&token, sizeof token}, iovec{to, bytes}};
  const std::array there{iovec{reinterpret_cast<void*>(token_address), sizeof token},
                         iovec{reinterpret_cast<void*>(address), bytes}};
  const ssize_t copied =
      process_vm_readv(static_cast<pid_t>(pid), here.data(), 2, there.data(), 2, 0);
  return copied == static_cast<ssize_t>(sizeof token + bytes) && token == team_.process(rank);
}

}  // namespace allfold::cpu
