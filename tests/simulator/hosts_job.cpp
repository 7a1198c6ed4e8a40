#include "simulator/hosts_job.hpp"

#include <algorithm>
#include <deque>

#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/scheduled.hpp"
#include "gpu/launch/prepare.hpp"
#include "plan/gpu_placement.hpp"
#include "simulator/block.hpp"
#include "simulator/proxy.hpp"
#include "util/math.hpp"

namespace allfold::simulator {
namespace {

/// The job is stuck if no call has ended for this many turns.
constexpr std::uint64_t most_turns_in_call = 400'000;

/// A schedule's operations count on a copy or a fold to begin with a barrier, as on a GPU.
class ScheduleBlock : public SimulatedBlock {
 public:
  ScheduleBlock(Machine& machine, BlockState& state, int thread,
                const protocol::GpuScratch& scratch, Defect defect)
      : SimulatedBlock(machine, state, thread, scratch, defect),
        lacks_barrier_(defect == Defect::removed_barrier) {}

  /// Only the barrier that completes a copy or a fold can be removed. Without the others, a thread
  /// would use addresses that nobody has worked out, and crash.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): algorithms are templates.
  void sync() {
    if (!std::exchange(has_just_worked_, false) || !lacks_barrier_) sync_all(true);
  }

  template <class MoveAt>
  void copy(int count, std::size_t longest, const MoveAt& move_at) {
    sync_all(true);
    SimulatedBlock::copy(count, longest, move_at);
    has_just_worked_ = true;
  }
  template <class BufferAt>
  void fold(const protocol::FoldShape& shape, const BufferAt& buffer) {
    sync_all(true);
    SimulatedBlock::fold(shape, buffer);
    has_just_worked_ = true;
  }

 private:
  bool lacks_barrier_;
  bool has_just_worked_ = false;
};

/// Zeroes that start on a cache line.
class AlignedBytes {
 public:
  explicit AlignedBytes(std::size_t bytes) : lines_(divide_up(bytes, sizeof lines_[0])) {}

  template <class T = std::byte>
  [[nodiscard]] T* get() {
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(128) CacheLineBytes {
    std::array<std::byte, 128> bytes;
  };

  std::vector<CacheLineBytes> lines_;
};

/// What the ranks of one host share.
struct SimulatedHost {
  SimulatedHost(const plan::Geometry& geometry, std::uint32_t first_epoch)
      : stride(round_up(geometry.region_bytes(), 128)),
        memory(std::size_t{geometry.ranks} * stride),
        scratch(geometry, memory.get(), stride),
        mailboxes(geometry.ranks) {
    std::fill_n(memory.get<std::uint32_t>(), geometry.ranks * stride / sizeof first_epoch,
                first_epoch);
    for (int rank = 0; rank < std::ssize(mailboxes); ++rank) {
      scratch.clear_epoch_flags(rank);
      scratch.progress(rank) = {};
      mailboxes[rank].limit_nanoseconds = 100 * most_turns_in_call;
      mailboxes[rank].arrived = first_epoch;
      mailboxes[rank].gate = 1;
    }
  }

  std::uint32_t stride;
  AlignedBytes memory;
  protocol::GpuScratch scratch;
  std::vector<protocol::Mailbox> mailboxes;
};

/// One rank's launch for a scenario: one task, or a send and a receive with half of the blocks
/// each.
struct SimulatedLaunch {
  testing::Bytes memory;
  std::vector<std::shared_ptr<const algorithms::PlannedProgram>> planned;
  std::deque<algorithms::PreparedTask> tasks;
  /// No program starts at 0.
  std::vector<std::byte> payload = std::vector<std::byte>(16);
  int pauses = 0;
};

struct RankOnHost {
  std::deque<AlignedBytes> memories;
  protocol::ProxyEndpoint endpoint;
  std::optional<ModelProxy> proxy;
  algorithms::DeviceComm device_comm{};
  std::deque<SimulatedLaunch> launches;
  std::deque<BlockState> blocks;
  Machine::Barrier end_of_kernel;
  int running_threads = 0;

  [[nodiscard]] protocol::Mailbox& mailbox() const { return device_comm.at.mailbox(); }
};

plan::Hosts hosts_in(const std::string& layout) {
  std::vector<std::uint64_t> hosts;
  for (const char letter : layout) hosts.push_back(letter - 'a');
  return plan::Hosts(hosts);
}

class HostsJob {
 public:
  HostsJob(const HostsSetting& setting, const std::vector<testing::Scenario>& scenarios)
      : setting_(setting),
        scenarios_(scenarios),
        random_(setting.seed),
        machine_(random_()),
        topology_(hosts_in(setting.layout)),
        ranks_(setting.layout.size()) {
    topology_.on_gpus = topology_.stages_transfers = true;
    topology_.forced = setting.forced;
    const auto lanes = static_cast<std::uint32_t>(up_to(3));
    // Short transfers make short messages take several rounds.
    topology_.limits = {.lanes = static_cast<int>(lanes),
                        .connections = up_to(std::min<int>(lanes, 2)),
                        .staging_bytes = 1024,
                        .scratch_bytes = 16384,
                        .network_bytes = 16384,
                        .message_bytes = std::size_t{32} * up_to(3)};
    network_.waits_for_receiver = random_() % 2 == 0;
    for (int host = 0; host < topology_.hosts.count(); ++host) {
      const auto members = static_cast<std::uint32_t>(topology_.hosts.members(host).size());
      hosts_.emplace_back(plan::Geometry{members, lanes, 1024, 16, 2, 32, 0},
                          random_() % (SimulatedBlock::epoch_mask + 1));
    }
    for (int rank = 0; rank < size(); ++rank) {
      set_up(rank);
      prepare(rank);
      start(rank);
    }
  }

  HostsOutcome run() {
    machine_.run([&] { watch(); });
    for (int rank = 0; rank < size(); ++rank) judge(rank);
    outcome_.turns = machine_.now();
    outcome_.has_bad_request = network_.has_seen_bad_request;
    outcome_.transfers_on_gpu = network_.transfers_on_gpu;
    outcome_.full_queues = network_.full_queues;
    outcome_.wraps = network_.wraps;
    return outcome_;
  }

 private:
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  int up_to(int most) { return 1 + static_cast<int>(random_() % most); }

  void set_up(int rank) {
    RankOnHost& own = ranks_[rank];
    const auto allocate = [&](std::size_t bytes) -> AlignedBytes& {
      return own.memories.emplace_back(bytes);
    };
    protocol::ProxyEndpoint& proxy = own.endpoint;
    proxy = algorithms::proxy_endpoint(topology_.limits, rank, size());
    proxy.queue_entries = 1U << up_to(2);
    proxy.mailbox =
        allocate(protocol::ProxyMailbox::bytes_for(size())).get<protocol::ProxyMailbox>();
    proxy.mailbox->gate.value = 1;
    proxy.cursors =
        allocate(protocol::ProxyCursors::bytes_for(size())).get<protocol::ProxyCursors>();
    proxy.network = allocate(proxy.network_at(protocol::proxy_slots)).get();
    if (setting_.network_on_gpu && rank % 2 == 1)
      proxy.network_on_gpu = allocate(proxy.network_at(protocol::proxy_slots)).get();
    proxy.scratch = allocate(std::size_t{proxy.lanes} * proxy.scratch_bytes).get();
    own.proxy.emplace(machine_, network_, proxy, setting_.defect);

    SimulatedHost& host = hosts_[topology_.hosts.of(rank)];
    own.device_comm.topology = plan::topology_of(host.scratch.geometry());
    own.device_comm.topology.time_sliced = setting_.time_sliced;
    own.device_comm.at = {
        host.scratch, host.mailboxes.data(), 0, {}, topology_.hosts.index_of(rank),
        false,        setting_.time_sliced};

    // As the launcher does, this gives a collective all its lanes if a peer may pause.
    const int least =
        std::max(setting_.time_sliced ? +proxy.lanes : 1, setting_.one_kernel ? 1 : 2);
    own.blocks.resize(std::max(least, up_to(4)));
  }

  void prepare(int rank) {
    RankOnHost& own = ranks_[rank];
    algorithms::Schedules schedules(topology_, own.endpoint, /*most_copied_bytes=*/8);
    for (const testing::Scenario& scenario : scenarios_) {
      SimulatedLaunch& launch = own.launches.emplace_back();
      launch.memory = scenario[rank].memory;
      for (Call call : scenario[rank].calls_at(launch.memory.data())) {
        call.number = own.launches.size();
        add_task(own, launch, call, launch.planned.emplace_back(schedules.find(call)).get());
      }
      const int blocks = static_cast<int>(own.blocks.size() / launch.tasks.size());
      const auto may_pause = [&](const algorithms::PreparedTask& task) {
        return task.planned != nullptr && task.task.channels <= blocks &&
               (launch.tasks.size() == 1 || task.pauses == 1);
      };
      // A rank stops pausing when its stream's queue is full.
      if (std::ranges::all_of(launch.tasks, may_pause))
        launch.pauses = std::min(launch.tasks[0].pauses, random_() % 4 == 0 ? up_to(4) - 1 : 1000);
      outcome_.pauses += launch.pauses;
      outcome_.calls_short_of_blocks += launch.tasks[0].task.channels > blocks ? 1 : 0;
    }
  }

  void add_task(const RankOnHost& own, SimulatedLaunch& launch, const Call& call,
                const algorithms::PlannedProgram* planned) {
    const auto serial = protocol::Serial::make(call.number, false);
    if (planned == nullptr) {
      launch.tasks.emplace_back(own.device_comm, algorithms::within_host(call, topology_.hosts),
                                serial, false);
      return;
    }
    algorithms::PreparedTask& prepared =
        launch.tasks.emplace_back(own.device_comm, own.endpoint, call, serial, *planned);
    if (planned->allows_zero_copy && random_() % 100 < setting_.zero_copy) {
      prepared.offer_input({});
      ++outcome_.zero_copy_calls;
    }
    outcome_.calls_of_several_rounds +=
        std::cmp_greater(planned->plan.chunks, planned->plan.lanes) ? 1 : 0;
    prepared.task.program_at =
        put_program(launch.payload, *planned, protocol::first_slot_for(call.kind),
                    /*is_alone=*/false, prepared.inputs);
  }

  void start(int rank) {
    RankOnHost& own = ranks_[rank];
    const int threads = 1 + up_to(3);
    const int slowness = (random_() % 3 == 0 ? 3 : 1) * (rank == 0 ? setting_.slowness : 1);
    own.end_of_kernel.threads = own.running_threads = static_cast<int>(own.blocks.size()) * threads;
    for (int index = 0; index < std::ssize(own.blocks); ++index) {
      own.blocks[index].barrier.threads = threads;
      for (int thread = 0; thread < threads; ++thread) {
        machine_.add_thread(rank * 8 + index, slowness * up_to(2), [this, &own, index, thread] {
          for (const SimulatedLaunch& launch : own.launches) run_launch(own, launch, index, thread);
          --own.running_threads;
        });
      }
    }
    for (int connection = 0; connection < own.endpoint.connections; ++connection) {
      machine_.add_thread(rank * 8 + 4 + connection, up_to(3), [&own, connection] {
        own.proxy->serve(connection,
                         [&] { return own.running_threads == 0 || own.mailbox().stop != 0; });
      });
    }
  }

  void run_launch(RankOnHost& own, const SimulatedLaunch& launch, int index, int thread) {
    ScheduleBlock block(machine_, own.blocks[index], thread, own.device_comm.at.scratch,
                        setting_.defect);
    const int count = static_cast<int>(launch.tasks.size());
    const int blocks = (static_cast<int>(own.blocks.size()) - index % count + count - 1) / count;
    const algorithms::PreparedTask& prepared = launch.tasks[index % count];
    algorithms::GpuTask task = prepared.task;
    task.is_followed = setting_.one_kernel && &launch != &own.launches.back();
    for (task.first_step = 0; task.first_step <= launch.pauses; ++task.first_step) {
      if (task.first_step > 0) pass_gate(own, launch.tasks[0].gate_after(task.first_step - 1));
      task.pause = task.first_step < launch.pauses;
      block.sync_all(true);
      prepared.planned != nullptr
          ? run_scheduled(block, task, launch.payload.data(), index / count, blocks)
          : run_task(block, task, index / count, blocks);
      if (!task.is_followed) {
        machine_.fence();
        machine_.sync(own.end_of_kernel, true);
      }
      last_progress_ = machine_.now();
    }
  }

  /// The stream passes once, for all threads.
  void pass_gate(RankOnHost& own, const std::uint64_t& gate) {
    while (gate != 1) machine_.yield();
    machine_.sync(own.end_of_kernel, true);
  }

  /// What the watchdogs do.
  void watch() {
    const bool has_aborted = setting_.abort_at && machine_.now() > *setting_.abort_at;
    outcome_.is_stuck |=
        machine_.now() - last_progress_ > most_turns_in_call / (has_aborted ? 16 : 1);
    for (int rank = 0; rank < size(); ++rank) {
      const bool aborts = has_aborted && rank == setting_.aborting_rank;
      if (!aborts && !outcome_.is_stuck && !network_.has_seen_bad_request) continue;
      ranks_[rank].mailbox().stop = ranks_[rank].mailbox().gate = 1;
      ranks_[rank].endpoint.mailbox->gate.value = 1;
    }
  }

  void judge(int rank) {
    const RankOnHost& own = ranks_[rank];
    const std::uint64_t finished = own.device_comm.at.progress().collectives.finished();
    outcome_.misleads |= own.endpoint.mailbox->finished_collectives != finished;
    std::uint64_t collectives = 0;
    for (std::size_t call = 0; call < scenarios_.size(); ++call) {
      const testing::Part& part = scenarios_[call][rank];
      const SimulatedLaunch& launch = own.launches[call];
      const bool is_expected = launch.memory == part.expected;
      if (!is_expected) outcome_.wrong_call = std::min(call, outcome_.wrong_call.value_or(call));

      const algorithms::GpuTask& task = launch.tasks.back().task;
      testing::Bytes failed = part.memory;
      const bool spans_hosts = launch.tasks.back().planned != nullptr;
      algorithms::for_each_written(
          task.kind(), task.route, task.input, task.output, spans_hosts ? rank : task.at.rank,
          spans_hosts ? size() : task.at.ranks(), [&](const std::byte* data, std::size_t bytes) {
            std::fill_n(failed.begin() + (data - launch.memory.data()), bytes, std::byte{0xFF});
          });
      if (task.is_message()) {
        outcome_.misleads |= !is_expected && launch.memory != failed;
      } else {
        outcome_.misleads |= ++collectives <= finished ? !is_expected : launch.memory != failed;
      }
    }
  }

  const HostsSetting& setting_;
  const std::vector<testing::Scenario>& scenarios_;
  testing::Random random_;
  Machine machine_;
  plan::MultihostTopology topology_;
  ModelNetwork network_;
  std::deque<SimulatedHost> hosts_;
  std::deque<RankOnHost> ranks_;
  std::uint64_t last_progress_ = 0;
  HostsOutcome outcome_;
};

}  // namespace

HostsOutcome run_across_hosts(const HostsSetting& setting,
                              const std::vector<testing::Scenario>& scenarios) {
  return HostsJob(setting, scenarios).run();
}

}  // namespace allfold::simulator
