// `swapcontext` makes a system call at every switch, so only a fibre's first entry uses a context.
#include "fake_cuda/fibres.hpp"

#include <ucontext.h>

#include <vector>

namespace allfold::fake {
namespace {

constexpr std::size_t stack_bytes = std::size_t{128} * 1024;

// Only the scheduler's thread runs fibres.
Fibre* running_fibre = nullptr;
std::jmp_buf resumed_from;

}  // namespace

std::shared_ptr<Fibre> Fibre::start(std::function<void()> body) {
  static auto& pool = *new std::vector<Fibre*>;
  if (pool.empty()) pool.push_back(new Fibre);
  Fibre* fibre = pool.back();
  pool.pop_back();
  fibre->body_ = std::move(body);
  return {fibre, [](Fibre* ended) { pool.push_back(ended); }};
}

void Fibre::serve() {
  for (;;) {
    running_fibre->body_();
    running_fibre->body_ = nullptr;
    yield();
  }
}

void Fibre::yield() {
  if (_setjmp(running_fibre->suspended_at_) == 0) _longjmp(resumed_from, 1);
}

void Fibre::resume() {
  static ucontext_t entry;
  running_fibre = this;
  if (_setjmp(resumed_from) != 0) return;
  if (stack_) _longjmp(suspended_at_, 1);
  stack_ = std::make_unique_for_overwrite<char[]>(stack_bytes);
  getcontext(&entry);
  entry.uc_stack = {stack_.get(), 0, stack_bytes};
  makecontext(&entry, serve, 0);
  setcontext(&entry);
}

}  // namespace allfold::fake
