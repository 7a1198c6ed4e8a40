// Usage: allfold-plan COLLECTIVE TYPE OP COUNT ROOT RANK cpu|PLACEMENT tcp|rdma HOST...
//        allfold-plan COLLECTIVE TYPE OP COUNT ROOT gpus RANKS PLACEMENT [registered] [graph]
//
// Prints as JSON how a call runs on ranks with these host numbers, or on the GPUs of one host. It
// reads the ALLFOLD_* variables. `allfold plan` checks the arguments before it runs this.
#include <algorithm>
#include <cstdio>
#include <span>
#include <stdexcept>

#include "core/call.hpp"
#include "core/settings.hpp"
#include "plan/gpu_placement.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/planner/across_hosts.hpp"
#include "plan/planner/assumed_gpus.hpp"
#include "util/json.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

/// The selector's choice and its reason, for ranks on the H100s of one host. With "registered"
/// among the `flags`, every rank has registered its buffers. They are aligned, and not in place.
std::string on_gpus(const Call& call, int ranks, std::string_view placement, std::span<char*> flags,
                    const Settings& settings) {
  const auto has = [&](std::string_view flag) { return std::ranges::count(flags, flag) != 0; };
  const plan::Links links{.peer_access = true,
                          .whole_lines = placement != "pcie",
                          .multicast = placement == "multicast" ? plan::all_nvls_types : 0};
  const plan::GpuTopology topology =
      plan::GpuPlacement(peers_of(ranks, placement, settings.gpu_blocks), 0)
          .topology(Tuning::load(settings.tuning_path).select(Medium::cuda, ranks),
                    settings.relaxed, links);
  const Choice forced{settings.algorithm, settings.protocol};
  plan::check_forced(topology, forced);
  // The eager calls of threads on one GPU share a launch.
  const bool has_all_ranks = placement == "threads";
  const plan::GpuSelection selection = plan::select_gpu(
      {call.kind, call.count * size_of(call.type), call.type, call.op}, topology, forced,
      {.has_all_ranks = has_all_ranks,
       .is_alone = !has_all_ranks,
       .is_registered = has("registered"),
       .is_aligned = true,
       .is_captured = has("graph")});
  return JsonObject{}
      .add("algorithm", name(selection.choice.algorithm))
      .add("protocol", name(selection.choice.protocol))
      .add("reason", selection.explain())
      .add("hops", selection.hops())
      .add("kernel", name(selection.kernel))
      .add("kernel_reason", selection.kernel_reason)
      .text();
}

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

std::string answer(std::span<char*> arguments) {
  std::vector<CallKind> kinds;
  for (const CollectiveRow& row : collective_table) {
    if (moves_data(row.kind) && !is_uneven(row.kind) && row.kind != CallKind::all_reduce_rms_norm)
      kinds.push_back(row.kind);
  }
  kinds.push_back(CallKind::barrier);
  constexpr std::size_t first_host = 8;
  if (arguments.size() < first_host) throw std::invalid_argument("run this as allfold plan");
  const Call call{.kind = named(kinds, arguments[0], "collective"),
                  .type = named(all_data_types, arguments[1], "type"),
                  .op = named(all_ops, arguments[2], "operator"),
                  .root = static_cast<int>(number(arguments[4])),
                  .count = number(arguments[3])};
  if (!supports(call.type, call.op))
    throw std::invalid_argument(concat(call.type, " has no ", call.op));
  const Settings settings = read_settings();
  if (arguments[5] == std::string_view{"gpus"})
    return on_gpus(call, static_cast<int>(number(arguments[6])), arguments[7],
                   arguments.subspan(first_host), settings);
  std::vector<std::uint64_t> keys;
  for (const char* host : arguments.subspan(first_host)) keys.push_back(number(host));
  if (keys.size() < 2) throw std::invalid_argument("run this as allfold plan");
  const AssumedCluster cluster{plan::Hosts(keys), arguments[6],
                               arguments[7] == std::string_view{"rdma"}};
  return across_hosts(call, cluster, static_cast<int>(number(arguments[5])), settings);
}

}  // namespace
}  // namespace allfold::planner

int main(int count, char** arguments) {
  try {
    const std::string json = allfold::planner::answer(std::span(arguments, count).subspan(1));
    return std::puts(json.c_str()) < 0 ? 1 : 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
