#include "faults/failing_calls.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <new>
#include <utility>

namespace allfold::test {
namespace {

thread_local int countdown = 0;
thread_local bool reports_ends_early = false;
thread_local bool has_reported_end = false;

bool is_end_due(int socket) {
  if (!reports_ends_early || std::exchange(has_reported_end, false)) return false;
  char first = 0;
  return has_reported_end = recv(socket, &first, 1, MSG_PEEK) > 0;
}

bool is_due() {
  if (countdown == 0 || --countdown > 0) return false;
  errno = ENOMEM;
  return true;
}

}  // namespace

void fail_call(int k) { countdown = k; }
bool stop_failing() { return std::exchange(countdown, 0) == 0; }
void report_ends_early() { reports_ends_early = true; }

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names.
#define WRAP(Result, name, failure, parameters, arguments) \
  extern "C" Result __real_##name parameters;              \
  extern "C" Result __wrap_##name parameters {             \
    return is_due() ? failure : __real_##name arguments;   \
  }

WRAP(void*, _Znwm, throw std::bad_alloc(), (std::size_t a), (a))
WRAP(int, accept4, -1, (int a, sockaddr* b, socklen_t* c, int d), (a, b, c, d))
WRAP(int, bind, -1, (int a, const sockaddr* b, socklen_t c), (a, b, c))
WRAP(int, connect, -1, (int a, const sockaddr* b, socklen_t c), (a, b, c))
WRAP(int, fstat, -1, (int a, struct stat* b), (a, b))
WRAP(int, ftruncate, -1, (int a, off_t b), (a, b))
WRAP(ssize_t, getrandom, -1, (void* a, size_t b, unsigned c), (a, b, c))
WRAP(int, listen, -1, (int a, int b), (a, b))
WRAP(int, memfd_create, -1, (const char* a, unsigned b), (a, b))
WRAP(void*, mmap, MAP_FAILED, (void* a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
WRAP(int, poll, -1, (pollfd * a, nfds_t b, int c), (a, b, c))
WRAP(ssize_t, sendmsg, -1, (int a, const msghdr* b, int c), (a, b, c))
WRAP(int, socket, -1, (int a, int b, int c), (a, b, c))

extern "C" ssize_t __real_recvmsg(int socket, msghdr* header, int flags);
extern "C" ssize_t __wrap_recvmsg(int socket, msghdr* header, int flags) {
  if (is_due()) return -1;
  if (!is_end_due(socket)) return __real_recvmsg(socket, header, flags);
  header->msg_controllen = 0;
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

}  // namespace allfold::test
