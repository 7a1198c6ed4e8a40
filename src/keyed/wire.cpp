#include "keyed/wire.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

namespace allfold::keyed {
namespace {

using Unread = std::span<const std::byte>;

constexpr std::size_t longest_text = 8192;

void put_bytes(Bytes& message, const void* data, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  message.insert(message.end(), first, first + bytes);
}

template <class... Fields>
void put(Bytes& message, const Fields&... fields) {
  (put_bytes(message, &fields, sizeof fields), ...);
}

/// Cuts it to `most` items.
template <class List>
void put_list(Bytes& message, const List& list, std::size_t most) {
  const auto count = static_cast<std::uint32_t>(std::min(list.size(), most));
  put(message, count);
  put_bytes(message, list.data(), count * sizeof list[0]);
}

void get_bytes(Unread& message, void* data, std::size_t bytes) {
  if (bytes > message.size()) refuse_message("a record is cut short");
  if (bytes > 0) std::memcpy(data, message.data(), bytes);
  message = message.subspan(bytes);
}

template <class Number>
Number get(Unread& message, Number least = std::numeric_limits<Number>::lowest(),
           Number most = std::numeric_limits<Number>::max()) {
  Number number{};
  get_bytes(message, &number, sizeof number);
  if (!(number >= least && number <= most)) refuse_message("a number is out of range");
  return number;
}

/// For a bool, or an enumeration of one byte.
template <class Choice>
Choice get_up_to(Unread& message, Choice last) {
  return static_cast<Choice>(get<std::uint8_t>(message, 0, static_cast<std::uint8_t>(last)));
}

template <class List>
List get_list(Unread& message, std::uint32_t most) {
  List list(get<std::uint32_t>(message, 0, most), {});
  get_bytes(message, list.data(), list.size() * sizeof list[0]);
  return list;
}

int get_rank(Unread& message) { return get<int>(message, nobody, most_ranks - 1); }

Claim get_claim(Unread& message) {
  return {.count = get<std::uint64_t>(message),
          .size = get<int>(message, 1, most_ranks),
          .speaker = get_rank(message),
          .root = get_rank(message),
          .root_speaker = get_rank(message),
          .sender = get_rank(message),
          .kind = get_up_to(message, Kind::broadcast),
          .type = get_up_to(message, all_data_types.back()),
          .op = get_up_to(message, all_ops.back()),
          .on_gpu = get_up_to(message, true)};
}

}  // namespace

void refuse_message(std::string_view flaw) {
  throw MismatchError(words("another node's manager cannot be understood: ", flaw));
}

std::vector<std::vector<int>> read_greetings(std::span<const Greeting> greetings) {
  std::vector<std::vector<int>> nodes;
  std::vector<std::size_t> node_led_by(greetings.size());
  for (int rank = 0; rank < std::ssize(greetings); ++rank) {
    const auto [version, leader] = greetings[rank];
    if (version != protocol_version) refuse_message("it is from another release of Allfold");
    if (leader < 0 || leader > rank || greetings[leader].leader != leader)
      refuse_message("a rank is on no node");
    if (leader == rank) {
      node_led_by[rank] = nodes.size();
      nodes.emplace_back();
    }
    nodes[node_led_by[leader]].push_back(rank);
  }
  return nodes;
}

void write(Bytes& message, const Fault& fault) {
  put(message, fault.kind);
  put_list(message, fault.text, longest_text);
  put_list(message, fault.ranks, most_ranks);
}

Fault read_fault(Unread& message) {
  return {get_up_to(message, ErrorKind::cuda), get_list<std::string>(message, longest_text),
          get_list<std::vector<int>>(message, most_ranks)};
}

void write(Bytes& message, const Report& report) {
  put(message, report.ticket);
  put_list(message, report.key, longest_key);
  put(message, report.state, report.first, report.overdue);
  const Claim& claim = report.claim;
  switch (report.state) {
    case Report::State::filling: return put_list(message, report.present, most_ranks);
    case Report::State::ready:
      return put(message, claim.count, claim.size, claim.speaker, claim.root, claim.root_speaker,
                 claim.sender, claim.kind, claim.type, claim.op, claim.on_gpu);
    case Report::State::failed: return write(message, report.fault);
  }
}

Report read_report(Unread& message) {
  Report report{.ticket = get<std::uint64_t>(message),
                .key = get_list<std::string>(message, longest_key),
                .state = get_up_to(message, Report::State::failed),
                .first = get_up_to(message, true),
                .overdue = get<double>(message, 0)};
  switch (report.state) {
    case Report::State::filling:
      report.present = get_list<std::vector<int>>(message, most_ranks);
      break;
    case Report::State::ready: report.claim = get_claim(message); break;
    case Report::State::failed: report.fault = read_fault(message); break;
  }
  return report;
}

void write(Bytes& message, const Verdict& verdict) {
  put(message, verdict.action, verdict.ticket, verdict.root);
  if (verdict.action != Verdict::Action::fail) return;
  put_list(message, verdict.key, longest_key);
  write(message, verdict.fault);
}

Verdict read_verdict(Unread& message) {
  Verdict verdict{.action = get_up_to(message, Verdict::Action::fail),
                  .ticket = get<std::uint64_t>(message),
                  .root = get_rank(message)};
  if (verdict.action != Verdict::Action::fail) return verdict;
  verdict.key = get_list<std::string>(message, longest_key);
  verdict.fault = read_fault(message);
  return verdict;
}

}  // namespace allfold::keyed
