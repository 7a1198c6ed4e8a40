#include "bench/sweep.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <deque>

#include "allfold/system.hpp"
#include "util/text.hpp"

namespace allfold::bench {
namespace {

constexpr int floor_turns = 3;

bool has_cpu_floor(const BenchSettings& settings) {
  return settings.peer != PeerKind::none && !settings.cuda && !spans_hosts(settings);
}

std::unique_ptr<DeviceRuntime> make_runtime(const BenchSettings& settings, int rank) {
  if (!settings.cuda) return make_cpu_runtime();
  const int gpus = gpu_count();
  if (built_with_cuda() && std::max(settings.gpu, 0) >= gpus) {
    throw Refusal(
        concat("--device: there is no GPU ", std::max(settings.gpu, 0), "; CUDA shows ", gpus));
  }
  return make_gpu_runtime(settings.gpu >= 0 ? settings.gpu
                                            : local_rank(settings, rank) % std::max(gpus, 1));
}

std::string bytes_and_gibibytes(double bytes) {
  std::array<char, 96> text{};
  std::snprintf(text.data(), text.size(), "%.0f bytes (%.1f GiB)", bytes, bytes / (1 << 30));
  return text.data();
}

void refuse_unless_it_fits(const RankContext& context, double bytes_per_rank) {
  const int ranks = context.control.size();
  const bool cuda = context.settings.cuda;
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  const auto allowed = static_cast<double>(
      std::ranges::min(context.control.all_gather<std::uint64_t>({address_space.rlim_cur})));
  const double in_a_process = bytes_per_rank * (context.settings.threads ? ranks : 1);
  if (in_a_process > allowed) {
    throw Refusal("the buffers do not fit in a process: " + bytes_and_gibibytes(in_a_process) +
                  " are needed and `ulimit -v` allows " + bytes_and_gibibytes(allowed));
  }
  const double needed = bytes_per_rank * (cuda ? ranks_per_gpu(context.settings, ranks)
                                               : context.control.most_on_a_machine());
  const auto free =
      std::ranges::min(context.control.all_gather<std::size_t>({context.runtime.free_bytes()}));
  if (needed <= static_cast<double>(free)) return;
  throw Refusal(std::string{"the buffers do not fit in "} + (cuda ? "the GPU's " : "") +
                "memory: " + bytes_and_gibibytes(needed) + " are needed and " +
                bytes_and_gibibytes(static_cast<double>(free)) + " are free");
}

/// The peer's time over Allfold's, round by round.
JsonObject compare(const CallTimer& ours, const CallTimer& theirs) {
  std::vector<double> ratios = theirs.turn_times();
  for (std::size_t round = 0; round < ratios.size(); ++round) {
    ratios[round] /= ours.turn_times()[round];
  }
  return JsonObject{}
      .add("median", median(ratios))
      .add("lower_quartile", quantile(ratios, 0.25))
      .add("upper_quartile", quantile(ratios, 0.75));
}

}  // namespace

Sweep::Sweep(const BenchSettings& settings, ControlComm& control, GlooCallback gloo)
    : plan_(plan(settings, control.size())),
      threads_(spans_hosts(settings) ? std::make_optional<LibraryThreads>() : std::nullopt),
      runtime_(make_runtime(settings, control.rank())),
      context_{settings, control, *runtime_},
      floor_{has_cpu_floor(settings) ? make_cpu_floor(context_) : make_floor(context_)} {
  // Streams made one after another get different hardware queues; libraries make more below.
  control.barrier();
  if (threads_) threads_->assign_new(std::nullopt);
  expect_progress("Allfold's set-up", settings.timeout_seconds);
  runs_.push_back({make_allfold(context_, {settings.algorithm, settings.protocol})});
  wait_until_idle(0);
  for (const Choice rival : settings.rivals) add_rival(rival);
  expect_progress("the peer's set-up", settings.timeout_seconds);
  switch (settings.peer) {
    case PeerKind::none: break;
    case PeerKind::mpi:
    case PeerKind::ucc: runs_.push_back({make_mpi(context_)}); break;
    case PeerKind::nccl: runs_.push_back({make_nccl(context_)}); break;
    case PeerKind::gloo: runs_.push_back({make_gloo(context_, gloo)}); break;
  }
  wait_until_idle(runs_.size() - 1);
  expect_progress("the set-up of buffers", settings.timeout_seconds);
  provide_buffers();
}

void Sweep::add_rival(Choice forced) {
  const BenchSettings& settings = context_.settings;
  const bool polls = forced.protocol == Protocol::ll || forced.protocol == Protocol::ll128;
  if (polls && settings.cuda && !settings.threads &&
      ranks_per_gpu(settings, context_.control.size()) > 1 &&
      !gpu_info(runtime_->device().index()).under_mps) {
    return;
  }
  try {
    runs_.push_back({make_allfold(context_, forced)});
    rivals_.push_back(concat(forced.algorithm, "/", forced.protocol));
    wait_until_idle(runs_.size() - 1);
  } catch (const InvalidArgumentError&) {
    if (forced.protocol != Protocol::ll128) throw;
  }
}

void Sweep::provide_buffers() {
  const BenchSettings& settings = context_.settings;
  std::size_t area_bytes = 0;
  for (const Series& series : plan_) {
    for (const Work& work : series)
      area_bytes = std::max(area_bytes, area_bytes_for(work, settings));
  }
  const bool own = settings.buffers == BufferSource::allocator;
  const std::size_t areas = 2 * settings.buffer_sets;
  const std::size_t arenas = own && has_peer() ? runs_.size() : 1;
  const std::size_t all_areas = areas * (arenas + (has_cpu_floor(settings) ? 1 : 0));
  refuse_unless_it_fits(context_, static_cast<double>(area_bytes) * static_cast<double>(all_areas));

  const std::size_t bytes = area_bytes * areas;
  std::shared_ptr<BufferArena> arena;
  for (LibraryRun& run : runs_) {
    if (arenas > 1 || !arena) {
      Memory memory = own ? run.library->allocate(bytes) : runtime_->allocate(bytes);
      arena = std::make_shared<BufferArena>(BufferArena{std::move(memory), area_bytes});
    }
    run.arena = arena;
    if (settings.buffers != BufferSource::ordinary) {
      run.registration = run.library->register_buffer(arena->memory, bytes);
    }
  }
  floor_.arena = runs_.front().arena;
  if (has_cpu_floor(settings))
    floor_.arena =
        std::make_shared<BufferArena>(BufferArena{floor_.library->allocate(bytes), area_bytes});
}

JsonObject Sweep::describe_set_up() const {
  JsonObject record;
  record.add("record", "set_up").add("allfold", runs_.front().library->identity());
  if (has_peer()) record.add("peer", runs_.back().library->identity());
  if (const Device device = runtime_->device(); device.is_cuda()) {
    const GpuInfo gpu = gpu_info(device.index());
    record.add("gpu", JsonObject{}
                          .add("name", gpu.name)
                          .add("count", gpu_count())
                          .add("memory_bytes", gpu.memory_bytes)
                          .add("mps", gpu.under_mps));
  }
  return record;
}

std::size_t Sweep::run() {
  const bool prints = context_.control.rank() == 0;
  if (prints) describe_set_up().print();
  for (const Series& series : plan_) {
    const Work& first = series.front();
    const bool any_order = context_.settings.relaxed && first.op == Op::sum &&
                           is_floating(first.type) && size_of(first.type) > 1;
    const PatternTable patterns{*runtime_,
                                any_order ? order_free_patterns(first.type, first.ranks)
                                          : hard_patterns(first.type, first.op, first.ranks),
                                first.type};
    const bool checks_rounding =
        context_.settings.check && has_peer() && RoundingCheck::applies_to(first);
    for (LibraryRun& run : runs_) {
      run.rounding.reset();
      if (checks_rounding) run.rounding.emplace(context_, first.type);
    }
    for (const Work& work : series) {
      const JsonObject record = measure(work, patterns);
      if (prints) record.print();
    }
  }
  runtime_->finish();
  context_.control.barrier();
  expect_progress("the teardown", context_.settings.timeout_seconds);
  return wrong_;
}

JsonObject Sweep::measure(const Work& work, const PatternTable& patterns) {
  // Deques, because timers point to rotations.
  std::deque<Rotation> rotations;
  std::deque<CallTimer> timers;
  for (LibraryRun& run : runs_) {
    if (!run.library->select(work)) break;
    if (rotations.empty() || run.arena != runs_.front().arena) {
      rotations.emplace_back(context_, *run.arena, work, patterns);
    }
    timers.emplace_back(context_, *run.library, rotations.back());
    wait_until_idle(timers.size() - 1);
  }
  for (int round = 0; round < context_.settings.rounds; ++round) {
    // Each goes first in every other round.
    for (std::size_t turn = 0; turn < timers.size(); ++turn) {
      const std::size_t library = (round + turn) % timers.size();
      timers[library].take_turn();
      wait_until_idle(library);
    }
  }

  JsonObject record;
  record.add("record", "result").add("call", describe(work));
  record.add("allfold", report(0, work, timers.front()));
  if (!context_.settings.rivals.empty()) {
    std::vector<JsonObject> rivals;
    for (std::size_t i = 1; i < timers.size(); ++i) {
      rivals.push_back(report(i, work, timers[i]));
      rivals.back().add("forced", rivals_[i - 1]).add("ratio", compare(timers.front(), timers[i]));
    }
    record.add("rivals", rivals);
  } else if (timers.size() > 1) {
    record.add("peer", report(1, work, timers.back()));
    record.add("ratio", compare(timers.front(), timers.back()));
    record.add("floor_us", time_floor(work, patterns));
  }
  return record;
}

void Sweep::wait_until_idle(std::size_t library) {
  if (!threads_) return;
  threads_->assign_new(library);
  if (threads_->wait_until_idle(library) || std::exchange(has_warned_of_threads_, true)) return;
  std::fprintf(stderr, "allfold-bench: rank %d: a thread of %s keeps running between its turns\n",
               context_.control.rank(), runs_[library].library->label());
}

/// What a library's threads use after its last call, until they sleep, counts too.
void Sweep::add_cpu_time(JsonObject& record, std::size_t library, CallTimer& timer) {
  if (!threads_ || !context_.settings.rivals.empty()) return;
  const double before = threads_->cpu_time(library);
  const auto [calls, by_caller] = timer.run_steadily();
  wait_until_idle(library);
  const double in_background = std::max(threads_->cpu_time(library) - before, 0.0);
  const auto per_call = [this, count = static_cast<double>(calls)](double own) {
    return context_.control.sum(own) / count;
  };
  record.add("cpu_us", per_call(by_caller + in_background));
  record.add("background_cpu_us", per_call(in_background));
}

JsonObject Sweep::report(std::size_t library, const Work& work, CallTimer& timer) {
  LibraryRun& run = runs_[library];
  const bool is_allfold = !has_peer() || library == 0;
  JsonObject record;
  record.add("time_us", median(timer.turn_times()))
      .add("p99_us", quantile(timer.batch_times(), 0.99))
      .add("calls_per_batch", timer.calls_per_batch())
      .add("batches", timer.batch_times().size())
      .add("caller_us", timer.caller_time());
  add_cpu_time(record, library, timer);
  run.library->explain(record);
  if (!work.pairs.empty()) record.add("rank_times_us", timer.rank_times());

  // A peer that rounds in another order is not wrong. The rounding check says how it rounds.
  if (context_.settings.check && (is_allfold || !work.rounds())) {
    const CheckCounts counts = timer.counts().over_all_ranks(context_.control);
    record.add("checked", counts.checked).add("wrong", counts.unequal);
    // The sum came through the library under test, so it is not the only witness.
    if (is_allfold) wrong_ += std::max(counts.unequal, timer.counts().unequal);
  }
  if (run.rounding) {
    record.add("rounding", run.rounding->take(*run.library, *run.arena, work));
    wait_until_idle(library);
  }
  return record;
}

std::optional<double> Sweep::time_floor(Work work, const PatternTable& patterns) {
  work.in_place = false;
  if (!floor_.library->select(work)) return std::nullopt;
  Rotation rotation{context_, *floor_.arena, work, patterns};
  BenchSettings unchecked = context_.settings;
  unchecked.check = false;
  CallTimer timer{{unchecked, context_.control, *runtime_}, *floor_.library, rotation};
  for (int turn = 0; turn < floor_turns; ++turn) timer.take_turn();
  return median(timer.turn_times());
}

}  // namespace allfold::bench
