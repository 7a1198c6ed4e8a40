// The worker's command line, and the measurements that it asks for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/options.hpp"
#include "bench/work.hpp"

namespace allfold::bench {

/// The run cannot be made as it was asked for, which every rank finds alike.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class BufferSource : std::uint8_t { ordinary, registered, allocator };
enum class InPlaceMode : std::uint8_t { out_of_place, in_place, both };
enum class PeerKind : std::uint8_t { none, mpi, ucc, nccl, gloo };

struct BenchSettings {
  std::vector<WorkKind> collectives{WorkKind::all_reduce};
  std::vector<DataType> types{DataType::float32};
  std::vector<Op> ops{Op::sum};
  std::vector<std::size_t> sizes{8, 1 << 10, 1 << 14, 1 << 18, 1 << 22, 1 << 26};
  /// One series of `sendrecv` for each list.
  std::vector<std::vector<RankPair>> pair_lists;
  int root = 0;
  InPlaceMode placement = InPlaceMode::both;

  /// How many ranks to start; 0 to be one rank of a launcher's job.
  int ranks = 0;
  /// By rank; empty for one host.
  std::vector<int> hosts;
  /// Whether those hosts are all on this machine, and talk over loopback.
  bool simulates_hosts = false;
  bool threads = false;
  bool bind = false;
  bool cuda = false;
  /// The GPU of every rank; negative to deal the ranks out over all GPUs.
  int gpu = -1;
  Algorithm algorithm = Algorithm::automatic;
  Protocol protocol = Protocol::automatic;
  bool relaxed = false;
  /// Further communicators, each forced to one of these, alternate with the first.
  std::vector<Choice> rivals;
  PeerKind peer = PeerKind::none;
  std::string peer_library;

  BufferSource buffers = BufferSource::ordinary;
  int buffer_sets = 1;
  int warm_ups = 1;
  int rounds = 9;
  /// Batches in a turn, and calls in a batch; 0 to choose for each size.
  int batches = 0;
  int calls = 0;
  bool graph = false;
  bool kernel_between = false;
  bool check = true;
  int timeout_seconds = 60;

  bool dry_run = false;
  bool find_hosts = false;
  bool help = false;
};

extern const std::string_view usage;

BenchSettings parse_arguments(std::span<char* const> arguments);

bool spans_hosts(const BenchSettings& settings);
/// How many ranks before this one share its machine, as all simulated hosts do.
int local_rank(const BenchSettings& settings, int rank);
/// The most ranks that run on any one machine, and on any one GPU.
int ranks_per_machine(const BenchSettings& settings, int ranks);
int ranks_per_gpu(const BenchSettings& settings, int ranks);

/// The same call at each size.
using Series = std::vector<Work>;

/// Everything to measure on `ranks` ranks, in order.
std::vector<Series> plan(const BenchSettings& settings, int ranks);

}  // namespace allfold::bench
