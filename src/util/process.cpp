#include "util/process.hpp"

#include <pthread.h>
#include <sys/random.h>

#include <cerrno>
#include <csignal>
#include <system_error>

#include "allfold/system.hpp"
#include "util/posix.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local bool on_library_thread = false;

/// A new thread inherits the signal mask of the one that starts it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { detail::process_token.store(0); });

}  // namespace

std::atomic<std::uint64_t> detail::process_token{0};

std::uint64_t detail::make_process_token() {
  const std::uint64_t made = random_word() | 1U;
  std::uint64_t current = 0;
  return process_token.compare_exchange_strong(current, made) ? made : current;
}

void fill_random(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t filled = getrandom(bytes.data(), bytes.size(), 0);
    if (filled < 0 && errno != EINTR) throw_system_error("get random bytes");
    if (filled > 0) bytes = bytes.subspan(filled);
  }
}

std::uint64_t random_word() {
  std::uint64_t word = 0;
  fill_random(std::as_writable_bytes(std::span{&word, 1}));
  return word;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  const StandardDescriptorGuard guard;
  try {
    std::thread thread([body = std::move(body)] {
      on_library_thread = true;
      // A thread's first exception allocates, and aborts if the heap is full by then.
      static_cast<void>(std::current_exception());
      body();
    });
    // This goes through /proc. A thread would name itself with prctl, which a sandbox may kill for.
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw ResourceError(concat("could not start one more thread (", name, "): ", error.what(),
                               "; see `ulimit -u` and `ulimit -v`"));
  }
}

void check_interrupt() {
  const auto check = interrupt_check.load();
  if (check != nullptr && !on_library_thread) check();
}

void set_interrupt_check(void (*check)()) { interrupt_check.store(check); }

}  // namespace allfold
