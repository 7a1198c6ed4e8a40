#include "keyed/wire.hpp"

#include <limits>

namespace allfold::keyed {
namespace {

constexpr std::size_t longest_text = 8192;

template <class Record>
Record unless_flawed(const ByteReader& message, Record record) {
  if (message.flaw() != nullptr) refuse_message(message.flaw());
  return record;
}

int get_rank(ByteReader& message) { return message.get_between(nobody, most_ranks - 1); }

CollectiveRequest get_request(ByteReader& message) {
  return {.count = message.get<std::uint64_t>(),
          .size = message.get_between(1, most_ranks),
          .origin = get_rank(message),
          .root = get_rank(message),
          .root_origin = get_rank(message),
          .sender = get_rank(message),
          .kind = message.get_up_to(KeyedKind::broadcast),
          .type = message.get_up_to(all_data_types.back()),
          .op = message.get_up_to(all_ops.back()),
          .on_gpu = message.get_up_to(true)};
}

}  // namespace

void refuse_message(std::string_view flaw) {
  throw MismatchError(concat("another node's manager cannot be understood: ", flaw));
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

Fault read_fault(ByteReader& message) {
  Fault fault{.kind = message.get_up_to(ErrorKind::divergence),
              .text = message.get_list<std::string>(longest_text),
              .ranks = message.get_list<std::vector<int>>(most_ranks)};
  return unless_flawed(message, std::move(fault));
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

NodeReport read_report(ByteReader& message) {
  NodeReport report{.ticket = message.get<std::uint64_t>(),
                    .key = message.get_list<std::string>(longest_key),
                    .state = message.get_up_to(NodeReport::Readiness::failed),
                    .first = message.get_up_to(true),
                    .overdue = message.get_between(0.0, std::numeric_limits<double>::max())};
  switch (report.state) {
    case NodeReport::Readiness::filling:
      report.present = message.get_list<std::vector<int>>(most_ranks);
      break;
    case NodeReport::Readiness::ready: report.request = get_request(message); break;
    case NodeReport::Readiness::failed: report.fault = read_fault(message); break;
  }
  return unless_flawed(message, std::move(report));
}

void write(Bytes& message, const Response& response) {
  put(message, response.action, response.ticket, response.root);
  if (response.action != Response::Action::fail) return;
  put_list(message, response.key, longest_key);
  write(message, response.fault);
}

Response read_response(ByteReader& message) {
  Response response{.action = message.get_up_to(Response::Action::fail),
                    .ticket = message.get<std::uint64_t>(),
                    .root = get_rank(message)};
  if (response.action == Response::Action::fail) {
    response.key = message.get_list<std::string>(longest_key);
    response.fault = read_fault(message);
  }
  return unless_flawed(message, std::move(response));
}

}  // namespace allfold::keyed
