#include "host/fetching.hpp"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <thread>

#include "base/process.hpp"
#include "base/text.hpp"

namespace allfold::host {
namespace {

/// 0 if it cannot be told.
std::uint64_t own_pid_namespace() {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Fetching::Fetching(control::Rendezvous& rendezvous, control::Session& session, bool wanted)
    : session_(session) {
  const Source own{wanted ? own_pid_namespace() : 0, getpid(),
                   reinterpret_cast<std::uint64_t>(&detail::process_token)};
  sources_ = rendezvous.all_gather(own);
  const auto neighbours = std::ranges::count(sources_, own.pid_namespace, &Source::pid_namespace);
  if (own.pid_namespace == 0 || neighbours != session.size()) {
    sources_.clear();
    return;
  }
  std::uint8_t reads_all = 1;
  for (int rank = 0; rank < session.size() && reads_all != 0; ++rank)
    reads_all = read(rank, 0, nullptr, 0) == 0 ? 1 : 0;
  if (std::ranges::count(rendezvous.all_gather(reads_all), 0) > 0) sources_.clear();
}

bool Fetching::can_offer(const void* data, std::size_t bytes) const {
  // A process that drops its privileges becomes unreadable, though not to itself.
  if (sources_.empty() || prctl(PR_GET_DUMPABLE) != 1) return false;
  auto* first = static_cast<std::byte*>(const_cast<void*>(data));
  std::array<std::byte, 2> ends{};
  const iovec here{ends.data(), ends.size()};
  const std::array there{iovec{first, 1}, iovec{first + bytes - 1, 1}};
  const auto pid = static_cast<pid_t>(sources_[session_.rank()].pid);
  return process_vm_readv(pid, &here, 1, there.data(), there.size(), 0) == std::ssize(ends);
}

int Fetching::read(int rank, std::uint64_t address, std::byte* to, std::size_t bytes) const {
  if (sources_.empty()) return EPERM;
  const auto [pid_namespace, pid, token_address] = sources_[rank];
  std::uint64_t token = 0;
  const std::array here{iovec{&token, sizeof token}, iovec{to, bytes}};
  const std::array there{iovec{reinterpret_cast<void*>(token_address), sizeof token},
                         iovec{reinterpret_cast<void*>(address), bytes}};
  const ssize_t copied =
      process_vm_readv(static_cast<pid_t>(pid), here.data(), 2, there.data(), 2, 0);
  if (copied < 0) return errno;
  if (token != session_.process(rank)) return ESRCH;
  return static_cast<std::size_t>(copied) == sizeof token + bytes ? 0 : EFAULT;
}

void Fetching::fetch(int rank, std::uint64_t address, std::byte* to, std::size_t bytes) const {
  const int reason = read(rank, address, to, bytes);
  if (reason == 0) return;
  // A dying process loses its memory before its lock, which takes a while if it has much.
  const auto deadline = deadline_after(reason == EPERM ? Seconds{0} : Seconds{0.5});
  for (; Clock::now() < deadline; std::this_thread::sleep_for(inspection_period / 4)) {
    if (session_.is_lost(rank)) session_.fail(session_.loss_error({rank}, session_.latest_call()));
    session_.throw_if_failed();
  }
  if (reason == ESRCH)
    throw PeerLostError(concat("rank ", rank, " died while its buffer was being read"), {rank});
  throw ResourceError(concat("could not read the buffer of rank ", rank, ": ",
                             std::generic_category().message(reason),
                             "; ALLFOLD_PROTOCOL=simple does without that"));
}

}  // namespace allfold::host
