// Exceptions and standard types pass between a program and the wheel's library, which was compiled
// by another compiler and holds a part of that one's C++ library. It prints what held.
#include <allfold/allfold.hpp>
#include <cstdio>
#include <exception>
#include <future>
#include <string>
#include <vector>

namespace {

const allfold::Options on_cpu{.device = allfold::Device::cpu()};

struct Interrupt : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Expected, class Call>
void expect(const char* subject, const Call& call) {
  try {
    call();
  } catch (const Expected& error) {
    const bool is_whole = !std::string(error.what()).empty();
    if (is_whole && std::current_exception() && std::uncaught_exceptions() == 0) std::puts(subject);
  }
}

/// The library makes it on one of its threads, and it outlives the communicators.
std::exception_ptr failure_of_a_request() {
  auto ranks = allfold::Communicator::create_all(2, on_cpu);
  std::vector<float> values(4);
  const auto request = allfold::async([&] { ranks[0].all_reduce(values, allfold::Op::sum); });
  std::promise<std::exception_ptr> failure;
  request.on_done([&](const std::exception_ptr& error) { failure.set_value(error); });
  ranks[1].abort();
  return failure.get_future().get();
}

void wait_for_an_aborted_manager() {
  allfold::Manager manager(on_cpu);
  std::vector<float> values(4);
  auto rank = manager.all_reduce({.key = "sum", .size = 2}, {values, values}, allfold::Op::sum);
  manager.abort();
  rank.get();
}

/// The library catches this program's exception, and throws it again.
void interrupt_a_wait() {
  auto ranks = allfold::Communicator::create_all(2, on_cpu);
  std::vector<float> values(4);
  allfold::set_interrupt_check([] { throw Interrupt("interrupted"); });
  ranks[0].all_reduce(values, allfold::Op::sum);
}

}  // namespace

int main() {
  expect<allfold::InvalidArgumentError>("thrown", [] { allfold::Device::parse("tpu"); });
  expect<allfold::AbortedError>("passed", [] { std::rethrow_exception(failure_of_a_request()); });
  expect<allfold::AbortedError>("promised", wait_for_an_aborted_manager);
  expect<Interrupt>("returned", interrupt_a_wait);
  if (!std::current_exception()) std::puts("released");
}
