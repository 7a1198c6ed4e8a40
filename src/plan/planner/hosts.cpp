#include "answers.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/traffic.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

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

}  // namespace

std::string across_hosts(const Call& call, const plan::Hosts& hosts, int rank,
                         const Settings& settings) {
  plan::check_forced_across_hosts(settings.protocol);
  const plan::MultihostTopology topology{
      .hosts = hosts,
      .forced = plan::beyond_gpus(settings.algorithm),
      .thresholds = Tuning::load(settings.tuning_path).select(Medium::hosts, hosts.ranks())};
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule = plan::schedule_chunk(call, topology, plan, rank, 0);
  const auto host = [](const plan::HostTraffic& each) {
    return concat(R"({"bytes_sent":)", each.bytes_sent, R"(,"bytes_received":)",
                  each.bytes_received, R"(,"messages_sent":)", each.messages_sent, R"(,"steps":)",
                  each.steps, R"(,"peers":)", each.peers, "}");
  };
  return concat(
      R"({"algorithm":"hierarchical","reason":"the ranks are on several hosts)",
      plan::is_multimem(settings.algorithm) ? ", where multimem cannot serve" : "",
      R"(","schedule":")", plan.algorithm, R"(","chunks":)", plan.chunks, R"(,"hosts":)",
      list(plan::count_traffic(call, topology), host), R"(,"steps":)",
      list(schedule.steps, [&](const plan::Step& step) { return describe(step, topology.hosts); }),
      "}");
}

}  // namespace allfold::planner
