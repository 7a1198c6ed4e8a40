#include <stdexcept>
#include <vector>

#include "answers.hpp"
#include "plan/gpu_placement.hpp"
#include "plan/gpu_selector.hpp"
#include "util/json.hpp"

namespace allfold::planner {
namespace {

constexpr int h100_multiprocessors = 132;

/// What the ranks would tell each other at set-up.
std::vector<plan::GpuPeerInfo> peers_of(int ranks, std::string_view placement, int block_limit) {
  const bool own_gpus = placement == "multicast" || placement == "nvlink" || placement == "pcie";
  std::vector<plan::GpuPeerInfo> peers;
  peers.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    peers.push_back({.process = placement.starts_with("thread") ? 0U : rank,
                     .gpu = {static_cast<char>(own_gpus ? rank : 0)},
                     .multiprocessors = h100_multiprocessors,
                     .under_mps = placement == "mps",
                     .link = GpuLink::automatic,
                     .block_limit = block_limit,
                     .first_epoch = 0});
  }
  return peers;
}

}  // namespace

std::string on_gpus(const Call& call, int ranks, std::string_view placement, bool registered,
                    const Settings& settings) {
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
       .is_registered = registered,
       .is_aligned = true});
  return JsonObject{}
      .add("algorithm", name(selection.choice.algorithm))
      .add("protocol", name(selection.choice.protocol))
      .add("reason", selection.explain())
      .add("hops", selection.hops())
      .add("kernel", name(selection.kernel))
      .add("kernel_reason", selection.kernel_reason)
      .text();
}

}  // namespace allfold::planner
