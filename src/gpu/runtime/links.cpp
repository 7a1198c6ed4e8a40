#include "gpu/runtime/links.hpp"

#include <algorithm>
#include <vector>

#include "gpu/launch/enqueue.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "numeric/order_free.hpp"
#include "util/back_off.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

constexpr const char* testing_links = "test the links between GPUs";
/// A test's kernel takes well under a millisecond, and the communicator may have no timeout.
constexpr Seconds longest_link_test{30};

/// Waits until every rank's `stream` has drained. The ranks compare notes every
/// `inspection_period`, since the bootstrap is what notices a death, an abort or Ctrl-C.
void await_all_streams(const Setup& setup, cudaStream_t stream) {
  const Seconds limit = std::min(longest_link_test, setup.team.monitor().timeout());
  const Clock::time_point deadline = deadline_after(limit);
  std::vector<int> stuck;
  try {
    do {
      const Clock::time_point next_round = Clock::now() + inspection_period;
      cudaError_t state = cudaSuccess;
      poll_until(spin_then_sleep, [&] {
        return (state = cudaStreamQuery(stream)) != cudaErrorNotReady || Clock::now() > next_round;
      });
      if (state != cudaErrorNotReady) check(state, testing_links);
      stuck = ranks_where(setup, state == cudaErrorNotReady);
      if (stuck.empty()) return;
    } while (all_succeeded(setup, Clock::now() < deadline));
  } catch (const TimeoutError&) {
    // Set-up's own deadline has passed, and its error would blame whoever was last in a round.
    if (stuck.empty()) throw;
  }
  throw TimeoutError(
      concat("set-up: the test of the links between GPUs did not finish on ", format_ranks(stuck),
             "; if peer access hangs on this machine, set ALLFOLD_GPU_LINK=host"),
      stuck);
}

/// Has all ranks `launch` at once, and returns how long this one's kernels took. They get a stream
/// of their own, so that one which hangs holds up no later set-up.
Seconds run_on_links(const Setup& setup, const Regions& regions, std::byte* uploads,
                     const std::function<void(Launcher&, cudaStream_t)>& launch) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), testing_links);
  const std::shared_ptr<CUstream_st> owned_stream(stream, cudaStreamDestroy);
  const auto sequence = std::make_shared<Sequence>(setup.gpu, uploads);
  const Event start(cudaEventDefault);
  const Event end(cudaEventDefault);
  setup.bootstrap.barrier();
  try {
    Launcher launcher(false, {stream}, 0, {sequence.get()});
    start.record(stream);
    launch(launcher, stream);
    end.record(stream);
    launcher.finish();
    await_all_streams(setup, stream);
  } catch (...) {
    // The kernels may still use the memory. Their sequence also keeps the process from counting as
    // idle, so no deferred free blocks behind them.
    const auto finish = [regions, sequence, owned_stream](void*) {
      cudaStreamSynchronize(owned_stream.get());
    };
    drop_later(setup.gpu, std::shared_ptr<void>(nullptr, finish));
    throw;
  }
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), testing_links);
  return Seconds{milliseconds / 1000};
}

/// For n ranks, a region has n cells that its rank reads into from the others, n that they write,
/// and then one with its own data. This makes those copies.
Seconds exchange_cells(const Setup& setup, const Regions& regions, std::size_t cell_bytes) {
  const int ranks = setup.team.size();
  const int rank = setup.team.rank();
  const auto cell = [&](int owner, int index) { return regions.of(owner) + index * cell_bytes; };
  std::vector<protocol::ByteMove> moves;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    moves.push_back({cell(rank, peer), cell(peer, 2 * ranks), cell_bytes});
    moves.push_back({cell(peer, ranks + rank), cell(rank, 2 * ranks), cell_bytes});
  }
  return run_on_links(setup, regions, cell(rank, 2 * ranks + 1), [&](Launcher& launcher, auto) {
    launch_moves(launcher, {setup.gpu.multiprocessors(), 0}, moves);
  });
}

/// A region has a cell for the input, one for the sum that it loaded, and one for each rank's sum.
bool nvls_adds(const Setup& setup, const Regions& regions, DataType type) {
  constexpr const char* action = "test multicast";
  constexpr std::size_t bytes = numeric::OrderFreeSum::bytes;
  const int ranks = setup.team.size();
  const int rank = setup.team.rank();
  const numeric::OrderFreeSum sum(type, ranks);
  std::byte* const own = regions.of(rank);
  std::byte* const everyone = regions.of(ranks);

  std::vector<std::byte> cells = sum.inputs[rank];
  cells.resize((2 + ranks) * bytes);
  setup.gpu.copy(own, cells.data(), cells.size(), action);
  run_on_links(setup, regions, nullptr, [&](Launcher& /*launcher*/, cudaStream_t stream) {
    for (const bool to_everyone : {false, true}) {
      protocol::NvlsSum work{to_everyone ? everyone + (2 + rank) * bytes : own + bytes, everyone,
                             bytes, type, to_everyone};
      void* arguments[] = {&work};
      check(cudaLaunchKernel(nvls_test_kernel(), 1, block_threads, arguments, 0, stream), action);
    }
  });
  setup.gpu.copy(cells.data(), own, cells.size(), action);
  bool right = true;
  for (std::size_t at = bytes; at < cells.size(); at += bytes)
    right &= std::ranges::equal(sum.result, std::span{cells}.subspan(at, bytes));
  return all_succeeded(setup, right);
}

}  // namespace

bool passes_self_test(const Setup& setup, const Regions& regions) {
  constexpr std::size_t cell_words = 64;
  constexpr std::size_t cell_bytes = cell_words * sizeof(std::uint32_t);
  const int ranks = setup.team.size();
  const int rank = setup.team.rank();
  const auto mark_of = [&](int owner) {
    return static_cast<std::uint32_t>(setup.team.id()) + owner;
  };
  setup.gpu.fill(regions.of(rank) + 2 * ranks * cell_bytes, cell_bytes, mark_of(rank));
  exchange_cells(setup, regions, cell_bytes);

  std::vector<std::uint32_t> found(2 * ranks * cell_words);
  setup.gpu.copy(found.data(), regions.of(rank), 2 * ranks * cell_bytes, testing_links);
  bool right = true;
  for (std::size_t word = 0; word < found.size(); ++word) {
    const int peer = static_cast<int>(word / cell_words) % ranks;
    right &= peer == rank || found[word] == mark_of(peer);
  }
  return all_succeeded(setup, right);
}

Seconds time_links(const Setup& setup, const Regions& regions) {
  // The first run finds everything cold, and other work may disturb any one of them.
  constexpr int runs = 3;
  const std::size_t cell_bytes = round_down(timed_region_bytes / (2 * setup.team.size() + 2), 128);
  Seconds best = Seconds::max();
  for (int run = 0; run < runs; ++run) {
    const Seconds own = exchange_cells(setup, regions, cell_bytes);
    best = std::min(best, std::ranges::max(setup.bootstrap.all_gather(own)));
  }
  return best;
}

plan::TypeSet test_nvls(const Setup& setup, const Regions& regions) {
  plan::TypeSet passed = 0;
  for (const DataType type : plan::nvls_types) {
    if (nvls_adds(setup, regions, type)) {
      passed |= plan::set_of(type);
    } else {
      log_once(LogLevel::warn,
               concat("multicast failed its self-test for ", type, ", which the GPUs add instead"));
    }
  }
  return passed;
}

}  // namespace allfold::gpu
