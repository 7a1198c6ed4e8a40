// One thread does the work of all this process's GPUs, and notices when none of it can go on.
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "fake_cuda/work.hpp"

namespace allfold::fake {
namespace {

/// Counts the steps forward on every GPU of the machine. Forked processes share it.
auto& machine_progress = *static_cast<std::atomic<std::uint32_t>*>(
    mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

struct Scheduler {
  std::list<std::shared_ptr<Work>> running;
  std::condition_variable has_work;
  bool has_thread = false;
  bool made_progress = false;
};

Scheduler& scheduler() {
  static auto* const instance = new Scheduler;
  return *instance;
}

void finish(Work& work) {
  Context& context = state().contexts[work.gpu];
  work.is_finished = true;
  work.finished_at = context.milliseconds;
  work.step = nullptr;
  --context.unfinished_work;
  if (work.queue) --*work.queue;
  for (std::shared_ptr<Work>& next : std::exchange(work.dependents, {})) {
    if (--next->unfinished_before == 0) scheduler().running.push_back(std::move(next));
  }
  note_progress();
  state().work_finished.notify_all();
}

[[noreturn]] void report_deadlock() {
  std::string text = "deadlock: no GPU makes progress.";
  for (const std::shared_ptr<Work>& work : scheduler().running) {
    text += concat(" GPU ", work->gpu, " is stuck in ", work->name);
    text += work->queue ? concat(", with ", *work->queue, " in its queue.") : ".";
  }
  for (const std::string& call : state().blocked)
    text += concat(" A thread is blocked in ", call, ".");
  report_misuse(text);
}

void run_gpus() {
  // A kernel may take a few rounds to get from what it has waited for to its next store.
  constexpr int rounds_before_sleep = 3;
  constexpr int longest_delay = 20'000;
  constexpr timespec millisecond{0, 1'000'000};
  Scheduler& own = scheduler();
  std::unique_lock lock(state().mutex);
  std::uint32_t seen = 0;
  // Counting sleeps, and not the time, keeps a starved process from looking deadlocked.
  for (int idle_rounds = 0;; ++idle_rounds) {
    own.has_work.wait(lock, [&] { return !own.running.empty(); });
    if (const std::uint32_t now = machine_progress; std::exchange(seen, now) != now)
      idle_rounds = 0;
    for (auto work = own.running.begin(); work != own.running.end();) {
      const bool is_finished = !(*work)->step || (*work)->step();
      if (is_finished) finish(**work);
      work = is_finished ? own.running.erase(work) : std::next(work);
    }
    // A thread that is not blocked may only be slow to make the launch that the GPUs wait for.
    const int limit = state().machine.stall_limit_milliseconds;
    if (idle_rounds > (state().blocked.empty() ? std::max(limit, longest_delay) : limit))
      report_deadlock();
    const bool made_progress = std::exchange(own.made_progress, false);
    lock.unlock();
    if (made_progress) {
      ++machine_progress;
      syscall(SYS_futex, &machine_progress, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    } else if (idle_rounds >= rounds_before_sleep) {
      syscall(SYS_futex, &machine_progress, FUTEX_WAIT, seen, &millisecond, nullptr, 0);
    }
    lock.lock();
  }
}

}  // namespace

void note_progress() { scheduler().made_progress = true; }

std::shared_ptr<Work> schedule(Work work, const WorkList& after) {
  Scheduler& own = scheduler();
  auto scheduled = std::make_shared<Work>(std::move(work));
  ++state().contexts[scheduled->gpu].unfinished_work;
  for (const std::shared_ptr<Work>& earlier : after) {
    if (!earlier || earlier->is_finished) continue;
    earlier->dependents.push_back(scheduled);
    ++scheduled->unfinished_before;
  }
  if (scheduled->unfinished_before == 0) own.running.push_back(scheduled);
  if (!std::exchange(own.has_thread, true)) std::thread(run_gpus).detach();
  own.has_work.notify_one();
  return scheduled;
}

void await(ApiCall& call, const std::shared_ptr<Work>& work) {
  call.block_until([work] { return !work || work->is_finished; });
}

}  // namespace allfold::fake
