#include "gpu/memory/ipc_exporter.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <future>
#include <set>
#include <utility>

#include "gpu/memory/deferred_free.hpp"
#include "gpu/memory/exportable.hpp"
#include "gpu/memory/memory.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

using algorithms::Shifts;

static_assert(plan::most_zero_copy_ranks <= RegistrationTable::most_ranks);

/// A peer answers in under a millisecond, unless its process is stopped or stuck in the driver.
constexpr std::chrono::seconds time_to_answer{1};
/// An idle peer unmaps at once, and ranks that run the same program become idle together.
constexpr std::chrono::milliseconds time_to_return{100};
constexpr std::chrono::milliseconds time_between_rounds{5};
/// Memory comes back only once peers have unmapped it. This bounds how much may be waiting for that
/// when another export starts.
constexpr std::size_t most_lingering_bytes = std::size_t{1} << 30U;

/// Those whose threads run.
using IpcExporters = Guarded<std::set<std::shared_ptr<IpcExporter>>>;

/// What an entry of the registration table holds.
struct IpcHandle {
  CUipcMemHandle handle;
  /// Ranks in the owner's process need no mapping.
  std::uint64_t process;
  std::uintptr_t start;
  std::size_t bytes;
  /// Unless 0, the memory comes as a descriptor with this key, and not by `handle`.
  std::uint64_t descriptor_key;
};

/// The mapping keeps the memory, even if its owner dies.
std::uintptr_t import_memory(const GpuDevice& gpu, const IpcHandle& ipc, const Descriptor& file) {
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  if (ipc.process == process_token())
    return is_within_reach(ipc.start) ? ipc.start : RegistrationTable::refusal;
  if (ipc.descriptor_key != 0) {
    const std::uintptr_t mapped = map_exported(gpu, file, ipc.bytes);
    return mapped != 0 ? mapped : RegistrationTable::refusal;
  }
  CUdeviceptr address = 0;
  const CUresult result =
      driver().open_ipc(&address, ipc.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return result == CUDA_SUCCESS ? address : RegistrationTable::refusal;
}

}  // namespace

IpcExporter::IpcExporter(const Setup& setup, std::vector<const Sequence*> sequences)
    : gpu_(setup.gpu),
      team_(setup.team),
      shares_launch_group_(setup.placement.launch_group.size() > 1),
      memory_(
          setup.bootstrap.share_memory("allfold-ipc", RegistrationTable::bytes_for(team_.size()))),
      table_(memory_->data(), team_.rank(), team_.size()),
      inbox_(setup.bootstrap),
      sequences_(std::move(sequences)) {}

std::shared_ptr<IpcExporter> IpcExporter::start(const Setup& setup,
                                                std::vector<const Sequence*> sequences) {
  const auto exporter = std::make_shared<IpcExporter>(setup, std::move(sequences));
  const auto alive = std::make_shared<std::promise<void>>();
  const std::future<void> started = alive->get_future();
  start_thread("allfold-ipc", [exporter, alive] {
    auto& exporters = per_process<IpcExporters>();
    std::unique_lock lock(exporters.mutex);
    exporters.value.insert(exporter);
    lock.unlock();
    exporter->table_.mark_alive();
    alive->set_value();
    exporter->run();
    exporter->table_.mark_gone();
    lock.lock();
    exporters.value.erase(exporter);
  }).detach();
  started.wait();
  return {exporter.get(), [exporter](IpcExporter* /*same*/) { exporter->retire(); }};
}

void IpcExporter::run() {
  for (;;) {
    const std::uint32_t seen = table_.notifications();
    const bool is_retired = is_retired_;
    const auto import_or_refuse = [&](const RegistrationTable::OpaqueHandle& handle) {
      const auto ipc = std::bit_cast<IpcHandle>(handle);
      // Also for a refusal, since a descriptor that waits in the inbox keeps the memory.
      const Descriptor file =
          ipc.descriptor_key != 0 ? inbox_.take(ipc.descriptor_key) : Descriptor{};
      return is_retired ? RegistrationTable::refusal : import_memory(gpu_, ipc, file);
    };
    PendingExports pending;
    const bool ran = unless_exiting([&] {
      table_.import_new(import_or_refuse);
      pending = reclaim(/*may_wait=*/false);
    });
    // Its mappings last as long as the process does, and so must its sign of life.
    if (!ran) {
      for (;;) pause();
    }
    if (is_retired && !pending.any) return;
    table_.sleep(seen, pending.any ? std::optional{time_between_rounds} : std::nullopt);
  }
}

bool IpcExporter::unmap_ended(bool all, bool may_wait) {
  const std::unique_lock lock(unmapping_, std::try_to_lock);
  if (!lock) return false;
  const auto unmap = [&](const RegistrationTable::OpaqueHandle& handle, std::uintptr_t address) {
    const auto ipc = std::bit_cast<IpcHandle>(handle);
    bool unmapped = ipc.process == process_token();
    const auto close = [&] {
      const OnGpu on(gpu_);
      const RelaxedCapture relaxed;
      if (ipc.descriptor_key != 0) {
        unmap_exported(address, ipc.bytes);
      } else {
        driver().close_ipc(address);
      }
      unmapped = true;
    };
    if (!unmapped) may_wait ? close() : if_idle(close);
    return unmapped;
  };
  return table_.unmap_ended(unmap, all);
}

void IpcExporter::retire() {
  {
    const std::lock_guard lock(mutex_);
    sequences_.clear();
    is_retired_ = true;
  }
  reclaim(/*may_wait=*/false);
  table_.wake();
}

std::optional<algorithms::ZeroCopyTask> IpcExporter::offer(const algorithms::PreparedTask& prepared,
                                                           Launcher& launcher) {
  if (!any_allocation_is_registered()) return std::nullopt;
  const algorithms::GpuTask& task = prepared.task;
  const bool has_input = task.route.input.only != algorithms::RouteSide::nobody;
  const bool gains_little =
      task.choice.algorithm == Algorithm::one_shot && plan::uses_packets(task.choice.protocol);
  // A rank with nothing to export goes by its own buffer too: an offer that is declined costs time.
  const auto input = export_buffer(has_input ? task.input : task.output,
                                   prepared.peers_read_input(), launcher, gains_little);
  if (!input) return std::nullopt;
  const auto output = prepared.peers_write_output() && !task.in_place
                          ? export_buffer(task.output, true, launcher, gains_little)
                          : input;
  if (!output) return std::nullopt;
  return prepared.with_offer(*input, *output);
}

std::optional<Shifts> IpcExporter::export_buffer(const void* data, bool is_used, Launcher& launcher,
                                                 bool gains_little) {
  const std::optional<IpcAllocation> allocation = find_ipc_capable(data);
  const auto registration = allocation ? registration_of(allocation->identity) : nullptr;
  if (!registration) return std::nullopt;
  const bool graph_keeps_it = launcher.is_captured() && !registration->lasts_until_freed;
  // Such a graph's launch takes a second hardware queue, where another rank's could wait for ever.
  if (graph_keeps_it && (shares_launch_group_ || gains_little)) return std::nullopt;
  Shifts shifts{};
  if (!is_used) return shifts;

  std::unique_lock lock(mutex_);
  const auto known = exports_.find(allocation->identity);
  const bool is_new = known == exports_.end();
  const ExportedAllocation* const exported =
      is_new ? post(*allocation, registration->owner) : &known->second;
  if (exported == nullptr) return std::nullopt;
  const int number = exported->number;
  lock.unlock();
  if (is_new) {
    const Clock::time_point deadline = Clock::now() + time_to_answer;
    poll_until(
        spin_then_sleep,
        [&] { return table_.is_answered(number) || team_.failed() || Clock::now() > deadline; },
        [&](Clock::time_point) { table_.answer_for_dead_peers(); });
  }
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer == team_.rank()) continue;
    const std::uintptr_t address = table_.answer(number, peer);
    if (address == 0 || address == RegistrationTable::refusal) return std::nullopt;
    shifts[peer] = address - allocation->start;
  }
  launcher.keep(registration, graph_keeps_it);
  return shifts;
}

bool IpcExporter::may_post() const {
  std::size_t lingering = 0;
  for (const ExportedAllocation& exported : ended_) lingering += exported.bytes;
  return lingering <= most_lingering_bytes && std::ranges::all_of(exports_, [&](const auto& entry) {
           return table_.is_answered(entry.second.number);
         });
}

IpcExporter::ExportedAllocation* IpcExporter::post(const IpcAllocation& allocation,
                                                   const std::shared_ptr<const void>& owner) {
  IpcHandle ipc{.handle = {},
                .process = process_token(),
                .start = allocation.start,
                .bytes = allocation.bytes,
                .descriptor_key = 0};
  const RelaxedCapture relaxed;
  forget_returned();
  if (!may_post() || table_.is_full()) return nullptr;
  if (allocation.is_exportable) {
    const Descriptor file = export_allocation(allocation);
    if (!file) return nullptr;
    ipc.descriptor_key = random_word() | 1U;
    inbox_.send_to_peers(ipc.descriptor_key, file.get());
  } else if (driver().export_ipc(&ipc.handle, allocation.start) != CUDA_SUCCESS) {
    return nullptr;
  }
  const std::optional<int> number =
      table_.post(std::bit_cast<RegistrationTable::OpaqueHandle>(ipc));
  if (!number) return nullptr;
  // If that is the number of one that has been returned since, it is now this export's.
  std::erase_if(ended_, [&](ExportedAllocation& exported) {
    if (exported.number == *number) drop_later(gpu_, std::move(exported.owner));
    return exported.number == *number;
  });
  return &(exports_[allocation.identity] = {*number, allocation.bytes, owner});
}

void IpcExporter::forget_returned() {
  std::erase_if(ended_, [&](ExportedAllocation& exported) {
    const bool is_returned = table_.is_returned(exported.number);
    if (is_returned) drop_later(gpu_, std::move(exported.owner));
    return is_returned;
  });
}

bool IpcExporter::end_exports() {
  std::vector<std::uint64_t> over;
  for (auto& [identity, exported] : exports_) {
    const auto registration = is_retired_ ? nullptr : registration_of(identity);
    if (!registration) {
      over.push_back(identity);
    } else if (exported.owner.owner_before(registration->owner) ||
               registration->owner.owner_before(exported.owner)) {
      drop_later(gpu_, std::exchange(exported.owner, registration->owner));
    }
  }
  if (over.empty()) return true;
  // Only now: a launch keeps its registration until its sequence knows of it. When a call ends,
  // peers have finished with its buffers, or its offers are retracted.
  if (!std::ranges::all_of(sequences_, &Sequence::has_finished)) return false;
  table_.answer_for_dead_peers();
  const Clock::time_point now = Clock::now();
  const bool peers_are_prompt = std::ranges::all_of(
      ended_, [&](const ExportedAllocation& exported) { return exported.awaited_until > now; });
  bool ended_all = true;
  for (const std::uint64_t identity : over) {
    if (!table_.is_answered(exports_.at(identity).number)) {
      ended_all = false;
      continue;
    }
    ExportedAllocation& exported =
        ended_.emplace_back(std::move(exports_.extract(identity).mapped()));
    exported.awaited_until = peers_are_prompt ? now + time_to_return : now;
    table_.end(exported.number);
  }
  return ended_all;
}

IpcExporter::PendingExports IpcExporter::reclaim(bool may_wait) {
  PendingExports pending;
  {
    const std::lock_guard lock(mutex_);
    if (!ended_.empty()) table_.answer_for_dead_peers();
    forget_returned();
    pending.any = !end_exports() || !ended_.empty();
    pending.is_imminent =
        std::ranges::any_of(ended_, [now = Clock::now()](const ExportedAllocation& exported) {
          return exported.awaited_until > now;
        });
  }
  pending.any |= !unmap_ended(is_retired_, may_wait);
  return pending;
}

void IpcExporter::wake_all() {
  auto& exporters = per_process<IpcExporters>();
  const std::lock_guard lock(exporters.mutex);
  for (const auto& exporter : exporters.value) exporter->table_.wake();
}

void IpcExporter::reclaim_all(const GpuDevice* waited_for) {
  auto& exporters = per_process<IpcExporters>();
  std::unique_lock lock(exporters.mutex);
  const std::set<std::shared_ptr<IpcExporter>> all = exporters.value;
  lock.unlock();
  const auto is_reclaimed = [&] {
    bool reclaimed = true;
    for (const auto& exporter : all)
      reclaimed &= !exporter->reclaim(&exporter->gpu_ == waited_for).is_imminent;
    return reclaimed;
  };
  poll_until(spin_then_sleep, is_reclaimed);
}

}  // namespace allfold::gpu
