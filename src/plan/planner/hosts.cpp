#include "answers.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/traffic.hpp"
#include "util/json.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

JsonObject describe(const plan::Step& step, const plan::Hosts& hosts) {
  std::vector<JsonObject> transfers;
  for (const plan::Transfer& each : step.transfers) {
    transfers.emplace_back()
        .add("kind", each.sends ? "send" : "receive")
        .add("rank", each.peer)
        .add("host", hosts.of(each.peer))
        .add("bytes", each.bytes())
        .add("partial", each.place.partial);
  }
  return JsonObject{}.add("transfers", transfers).add("reduces", !step.folds.empty());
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
  std::vector<JsonObject> traffic;
  for (const plan::HostTraffic& each : plan::count_traffic(call, topology)) {
    traffic.emplace_back()
        .add("bytes_sent", each.bytes_sent)
        .add("bytes_received", each.bytes_received)
        .add("messages_sent", each.messages_sent)
        .add("steps", each.steps)
        .add("peers", each.peers);
  }
  std::vector<JsonObject> steps;
  steps.reserve(schedule.steps.size());
  for (const plan::Step& step : schedule.steps) steps.push_back(describe(step, topology.hosts));
  const char* note = plan::is_multimem(settings.algorithm) ? ", where multimem cannot serve" : "";
  return JsonObject{}
      .add("algorithm", "hierarchical")
      .add("reason", concat("the ranks are on several hosts", note))
      .add("schedule", concat(plan.algorithm))
      .add("chunks", plan.chunks)
      .add("hosts", traffic)
      .add("steps", steps)
      .text();
}

}  // namespace allfold::planner
