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

CollectiveRequest get_request(Unread& message) {
  return {.count = get<std::uint64_t>(message),
          .size = get<int>(message, 1, most_ranks),
          .origin = get_rank(message),
          .root = get_rank(message),
          .root_origin = get_rank(message),
          .sender = get_rank(message),
          .kind = get_up_to(message, KeyedKind::broadcast),
          .type = get_up_to(message, all_data_types.back()),
          .op = get_up_to(message, all_ops.back()),
          .on_gpu = get_up_to(message, true)};
}

}  // namespace

void refuse_message(std::string_view flaw) {
  throw MismatchError(words("another node's manager cannot be understood: ", flaw));
}

std::vector<std::vector<int>> read_hellos(std::span<const NodeHello> hellos) {
  std::vector<std::vector<int>> nodes;
  std::vector<std::size_t> node_led_by(hellos.size());
  for (int rank = 0; rank < std::ssize(hellos); ++rank) {
    const auto [version, leader] = hellos[rank];
    if (version != protocol_version) refuse_message("it is from another release of Allfold");
    if (leader < 0 || leader > rank || hellos[leader].leader != leader)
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

void write(Bytes& message, const NodeReport& report) {
  put(message, report.ticket);
  put_list(message, report.key, longest_key);
  put(message, report.state, report.first, report.overdue);
  const CollectiveRequest& request = report.request;
  switch (report.state) {
    case NodeReport::Readiness::filling: return put_list(message, report.present, most_ranks);
    case NodeReport::Readiness::ready:
      return put(message, request.count, request.size, request.origin, request.root,
                 request.root_origin, request.sender, request.kind, request.type, request.op,
                 request.on_gpu);
    case NodeReport::Readiness::failed: return write(message, report.fault);
  }
}

NodeReport read_report(Unread& message) {
  NodeReport report{.ticket = get<std::uint64_t>(message),
                    .key = get_list<std::string>(message, longest_key),
                    .state = get_up_to(message, NodeReport::Readiness::failed),
                    .first = get_up_to(message, true),
                    .overdue = get<double>(message, 0)};
  switch (report.state) {
    case NodeReport::Readiness::filling:
      report.present = get_list<std::vector<int>>(message, most_ranks);
      break;
    case NodeReport::Readiness::ready: report.request = get_request(message); break;
    case NodeReport::Readiness::failed: report.fault = read_fault(message); break;
  }
  return report;
}

void write(Bytes& message, const Response& response) {
  put(message, response.action, response.ticket, response.root);
  if (response.action != Response::Action::fail) return;
  put_list(message, response.key, longest_key);
  write(message, response.fault);
}

Response read_response(Unread& message) {
  Response response{.action = get_up_to(message, Response::Action::fail),
                    .ticket = get<std::uint64_t>(message),
                    .root = get_rank(message)};
  if (response.action != Response::Action::fail) return response;
  response.key = get_list<std::string>(message, longest_key);
  response.fault = read_fault(message);
  return response;
}

}  // namespace allfold::keyed
