// Usage: allfold-plan COLLECTIVE TYPE OP COUNT ROOT RANK HOST...
//
// Prints as JSON how a call runs on ranks with these host numbers: each host's traffic, and the
// steps of one rank's first chunk. `allfold plan` checks the numbers before it runs this.
#include <algorithm>
#include <cstdio>
#include <span>
#include <stdexcept>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "plan/traffic.hpp"

namespace allfold {
namespace {

template <class Values>
auto named(const Values& values, std::string_view wanted, const char* what) {
  std::string valid;
  for (const auto value : values) {
    if (name(value) == wanted) return value;
    valid += concat(valid.empty() ? "" : ", ", value);
  }
  throw std::invalid_argument(concat("the ", what, " is ", wanted, ", but must be one of ", valid));
}

std::size_t number(std::string_view text) { return parse_number<std::size_t>(text).value(); }

template <class Items, class Spell>
std::string list(const Items& items, Spell spell) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ",", spell(item));
  return concat("[", text, "]");
}

std::string describe(const plan::Step& step, const plan::Hosts& hosts) {
  const auto transfer = [&](const plan::Transfer& each) {
    return concat(R"({"kind":")", each.sends ? "send" : "receive", R"(","rank":)", each.peer,
                  R"(,"host":)", hosts.of(each.peer), R"(,"bytes":)", each.bytes(),
                  R"(,"partial":)", each.place.partial ? "true}" : "false}");
  };
  return concat(R"({"transfers":)", list(step.transfers, transfer), R"(,"reduces":)",
                step.folds.empty() ? "false}" : "true}");
}

std::string answer(std::span<char*> arguments) {
  using enum CallKind;
  constexpr std::array kinds{all_reduce, reduce,    reduce_scatter, all_gather, gather,
                             scatter,    broadcast, all_to_all,     barrier};
  constexpr std::size_t first_host = 6;
  if (arguments.size() < first_host + 2) throw std::invalid_argument("run this as allfold plan");
  const Call call{.kind = named(kinds, arguments[0], "collective"),
                  .type = named(all_data_types, arguments[1], "type"),
                  .op = named(all_ops, arguments[2], "operator"),
                  .root = static_cast<int>(number(arguments[4])),
                  .count = number(arguments[3])};
  if (!supports(call.type, call.op))
    throw std::invalid_argument(concat(call.type, " has no ", call.op));
  std::vector<std::uint64_t> keys;
  for (const char* host : arguments.subspan(first_host)) keys.push_back(number(host));
  const Tuning tuning = Tuning::load(read_settings().tuning_path);
  const plan::NetTopology topology{
      .hosts = plan::Hosts(keys),
      .thresholds = tuning.select(Medium::hosts, static_cast<int>(keys.size()))};
  const plan::NetPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule =
      plan::schedule_chunk(call, topology, plan, static_cast<int>(number(arguments[5])), 0);
  const auto host = [](const plan::HostTraffic& each) {
    return concat(R"({"bytes_sent":)", each.bytes_sent, R"(,"bytes_received":)",
                  each.bytes_received, R"(,"messages_sent":)", each.messages_sent, R"(,"steps":)",
                  each.steps, R"(,"peers":)", each.peers, "}");
  };
  return concat(
      R"({"schedule":")", plan.algorithm, R"(","chunks":)", plan.chunks, R"(,"hosts":)",
      list(plan::count_traffic(call, topology), host), R"(,"steps":)",
      list(schedule.steps, [&](const plan::Step& step) { return describe(step, topology.hosts); }),
      "}");
}

}  // namespace
}  // namespace allfold

int main(int count, char** arguments) {
  try {
    return std::puts(allfold::answer(std::span(arguments, count).subspan(1)).c_str()) < 0 ? 1 : 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
