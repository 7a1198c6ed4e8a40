// Everything that a manager reads from another, and what the coordinator makes of it.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "keyed/coordinator.hpp"

namespace allfold::keyed {
namespace {

using Input = std::span<const std::byte>;

template <class Record>
Record read_and_rewrite(Record (*read)(ByteReader&), Input& input) {
  const Input before = input;
  ByteReader reader(input);
  Record record = read(reader);
  input = reader.unread();
  Bytes again;
  write(again, record);
  if (!std::ranges::equal(again, before.first(before.size() - input.size()))) std::abort();
  return record;
}

void read_any_hellos(Input input) {
  std::vector<NodeHello> hellos(input.size() / sizeof(NodeHello));
  if (hellos.empty()) return;
  std::memcpy(hellos.data(), input.data(), hellos.size() * sizeof(NodeHello));
  std::size_t placed = 0;
  for (const std::vector<int>& node : read_hellos(hellos)) placed += node.size();
  if (placed != hellos.size()) std::abort();
}

/// Sets one byte of it, since random bytes are hardly ever a whole request.
NodeReport spoil_sound_report(Input& input) {
  Bytes message;
  write(message, NodeReport{.ticket = 1,
                            .key = "k",
                            .state = NodeReport::Readiness::ready,
                            .first = true,
                            .request = {.size = 4}});
  message[std::to_integer<std::size_t>(input[0]) % message.size()] = input[1];
  input = input.subspan(2);
  Input unread = message;
  return read_and_rewrite(read_report, unread);
}

/// Whatever three nodes report, each response can be read by the node that gets it.
void coordinate(Input input) {
  Budget failures(1 << 12);
  Coordinator coordinator({{0, 3}, {1}, {2}}, failures, [](int node, const Response& response) {
    Bytes message;
    write(message, response);
    ByteReader reader(message);
    try {
      read_response(reader);
    } catch (const Error&) {
      std::abort();
    }
    if (node < 0 || node > 2) std::abort();
  });
  while (!input.empty()) {
    // One report may come from several nodes, or matches would be too rare to find.
    const auto senders = std::to_integer<unsigned>(input.front());
    input = input.subspan(1);
    const NodeReport report = senders < 128 && input.size() >= 2
                                  ? spoil_sound_report(input)
                                  : read_and_rewrite(read_report, input);
    for (int node = 0; node < 3; ++node) {
      if ((senders >> node & 1U) != 0) coordinator.on_report(node, report);
    }
    coordinator.launch();
    if (failures.retire_oldest()) coordinator.forget_retired();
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
      case 0: read_any_hellos(input); break;
      case 1: read_and_rewrite(read_fault, input); break;
      case 2: read_and_rewrite(read_response, input); break;
      default: coordinate(input);
    }
  } catch (const allfold::MismatchError&) {
    // The message was refused.
  }
  return 0;
}
