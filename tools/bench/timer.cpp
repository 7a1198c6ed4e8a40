#include "bench/timer.hpp"

#include <algorithm>
#include <chrono>
#include <limits>

#include "bench/library_threads.hpp"

namespace allfold::bench {
namespace {

// In microseconds. Turns are short, because a machine's speed drifts within seconds.
constexpr double longest_batch = 10'000;
constexpr double turn_length = 4'000;
constexpr double steady_length = 25'000;
constexpr double never = std::numeric_limits<double>::infinity();

double now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>{time}.count();
}

std::size_t how_many_fit(double each, double total, std::size_t most) {
  return static_cast<std::size_t>(std::clamp(total / each, 1.0, static_cast<double>(most)));
}

}  // namespace

double quantile(std::vector<double> values, double fraction) {
  std::sort(values.begin(), values.end());
  const double position = fraction * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const std::size_t above = std::min(below + 1, values.size() - 1);
  return std::lerp(values[below], values[above], position - static_cast<double>(below));
}

CallTimer::CallTimer(const RankContext& context, TimedLibrary& library, Rotation& rotation)
    : context_(context),
      library_(library),
      rotation_(rotation),
      rank_times_(context.control.size()),
      caller_times_(context.control.size()) {
  const BenchSettings& settings = context.settings;
  // The first call is never captured: that is when libraries connect and load their kernels.
  double one_call = never;
  for (int call = 0; call <= settings.warm_ups; ++call) {
    const BatchInterval interval = run_batch();
    one_call = std::min(one_call, interval.end - interval.start);
  }
  calls_ = rotation.slots();
  if (settings.calls == 0)
    calls_ = how_many_fit(context.control.max(one_call), longest_batch, calls_);

  if (settings.graph) {
    context.runtime.finish();
    context.control.barrier();
    for (std::size_t set = 0; set < rotation.sets(); ++set) {
      graphs_.push_back(context.runtime.record([&, set] { rotation.run(library, set, calls_); }));
    }
  }

  context.control.barrier();
  const double start = now();
  run_batch();
  const double with_checks = context.control.max(now() - start);
  batches_ = settings.batches > 0 ? settings.batches : how_many_fit(with_checks, turn_length, 500);
}

void CallTimer::issue_batch() {
  if (graphs_.empty()) {
    rotation_.run(library_, rotation_.current(), calls_);
  } else {
    graphs_[rotation_.current()]();
  }
}

CallTimer::BatchInterval CallTimer::run_batch() {
  expect_progress(library_.label(), context_.settings.timeout_seconds);
  context_.runtime.finish();
  context_.control.line_up();

  const double start = now();
  issue_batch();
  const double issuing = context_.settings.cuda ? now() - start : 0;
  context_.runtime.finish();
  const double end = now();

  library_.settle();
  if (context_.settings.check) counts_.check(context_.runtime, rotation_.outputs(calls_));
  rotation_.advance();
  return context_.control.shares_clock() ? BatchInterval{start, end, issuing}
                                         : BatchInterval{0, end - start, issuing};
}

void CallTimer::take_turn() {
  // The other library has just had the caches. A batch that fills a turn is too long to notice.
  if (batches_ > 1) run_batch();
  std::vector<BatchInterval> own(batches_);
  for (BatchInterval& interval : own) interval = run_batch();
  const std::vector<BatchInterval> all = context_.control.all_gather(own);

  std::vector<double> times(batches_);
  for (std::size_t batch = 0; batch < batches_; ++batch) {
    double start = never;
    for (std::size_t i = batch; i < all.size(); i += batches_)
      start = std::min(start, all[i].start);
    for (std::size_t i = batch; i < all.size(); i += batches_) {
      const double time = (all[i].end - start) / static_cast<double>(calls_);
      rank_times_[i / batches_].push_back(time);
      caller_times_[i / batches_].push_back(all[i].issuing / static_cast<double>(calls_));
      times[batch] = std::max(times[batch], time);
    }
  }
  batch_times_.insert(batch_times_.end(), times.begin(), times.end());
  turn_times_.push_back(median(times));
}

std::pair<std::size_t, double> CallTimer::run_steadily() {
  const double batch_time = median(turn_times_) * static_cast<double>(calls_);
  const std::size_t batches = how_many_fit(batch_time, steady_length, 10'000);
  expect_progress(library_.label(), context_.settings.timeout_seconds);
  context_.runtime.finish();
  context_.control.line_up();
  const double before = own_cpu_time();
  for (std::size_t batch = 0; batch < batches; ++batch) {
    issue_batch();
    context_.runtime.finish();
  }
  const double used = own_cpu_time() - before;
  library_.settle();
  rotation_.advance();
  return {batches * calls_, used};
}

std::optional<double> CallTimer::caller_time() const {
  const BenchSettings& settings = context_.settings;
  if (!settings.cuda || settings.graph || settings.kernel_between || calls_ > most_queued_calls)
    return std::nullopt;
  double slowest = 0;
  for (const std::vector<double>& times : caller_times_) slowest = std::max(slowest, median(times));
  return slowest;
}

std::vector<double> CallTimer::rank_times() const {
  std::vector<double> times(rank_times_.size());
  std::transform(rank_times_.begin(), rank_times_.end(), times.begin(), median);
  return times;
}

}  // namespace allfold::bench
