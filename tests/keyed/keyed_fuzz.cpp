// Everything that a manager reads from another, and what the arbiter makes of it.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "keyed/arbiter.hpp"

namespace allfold::keyed {
namespace {

using Input = std::span<const std::byte>;

template <class Record>
Record read_and_rewrite(Record (*read)(Input&), Input& input) {
  const Input before = input;
  Record record = read(input);
  Bytes again;
  write(again, record);
  if (!std::ranges::equal(again, before.first(before.size() - input.size()))) std::abort();
  return record;
}

void greet(Input input) {
  std::vector<Greeting> greetings(input.size() / sizeof(Greeting));
  if (greetings.empty()) return;
  std::memcpy(greetings.data(), input.data(), greetings.size() * sizeof(Greeting));
  std::size_t seated = 0;
  for (const std::vector<int>& node : read_greetings(greetings)) seated += node.size();
  if (seated != greetings.size()) std::abort();
}

/// Sets one byte of it, since random bytes are hardly ever a whole claim.
Report spoil_sound_report(Input& input) {
  Bytes message;
  write(message, Report{.ticket = 1,
                        .key = "k",
                        .state = Report::State::ready,
                        .first = true,
                        .claim = {.size = 4}});
  message[std::to_integer<std::size_t>(input[0]) % message.size()] = input[1];
  input = input.subspan(2);
  Input unread = message;
  return read_and_rewrite(read_report, unread);
}

/// Whatever three nodes report, each verdict can be read by the node that gets it.
void arbitrate(Input input) {
  Budget failures(1 << 12);
  Arbiter arbiter({{0, 3}, {1}, {2}}, failures, [](int node, const Verdict& verdict) {
    Bytes message;
    write(message, verdict);
    Input unread = message;
    try {
      read_verdict(unread);
    } catch (const Error&) {
      std::abort();
    }
    if (node < 0 || node > 2) std::abort();
  });
  while (!input.empty()) {
    // One report may come from several nodes, or matches would be too rare to find.
    const auto speakers = std::to_integer<unsigned>(input.front());
    input = input.subspan(1);
    const Report report = speakers < 128 && input.size() >= 2
                              ? spoil_sound_report(input)
                              : read_and_rewrite(read_report, input);
    for (int node = 0; node < 3; ++node) {
      if ((speakers >> node & 1U) != 0) arbiter.hear(node, report);
    }
    arbiter.launch();
    if (failures.retire_oldest()) arbiter.forget_retired();
  }
}

}  // namespace
}  // namespace allfold::keyed

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace allfold::keyed;
  if (size == 0) return 0;
  Input input = std::as_bytes(std::span{data + 1, size - 1});
  try {
    switch (data[0] % 8) {
      case 0: greet(input); break;
      case 1: read_and_rewrite(read_fault, input); break;
      case 2: read_and_rewrite(read_verdict, input); break;
      default: arbitrate(input);
    }
  } catch (const allfold::MismatchError&) {
    // The message was refused.
  }
  return 0;
}
