#include "gpu/launch/launcher.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "gpu/device/algorithms/fixed_rank_ll.hpp"
#include "util/math.hpp"

namespace allfold::gpu {
namespace {

using algorithms::Predecessor;

/// The headers have a warp to themselves, so that they travel beside the data.
unsigned ll_threads_for(const algorithms::GpuTask& task) {
  const bool ll128 = task.choice.protocol == Protocol::ll128;
  return round_up(algorithms::data_threads(task.chunk, ll128, warp_threads), warp_threads) +
         warp_threads;
}

}  // namespace

void load_kernels() {
  std::vector kernels{generic_kernel(),
                      ll_kernel(false),
                      ll_kernel(true),
                      zero_copy_kernel(),
                      reductions_kernel(),
                      moves_kernel(),
                      nvls_test_kernel(),
                      upload_kernel(),
                      multihost_kernel(),
                      mixed_kernel(),
                      parts_kernel(),
                      push_kernel(),
                      ready_mark_kernel(),
                      stamp_kernel(),
                      scan_kernel(),
                      report_scan_kernel(),
                      hold_scanned_kernel(),
                      digest_kernel(),
                      rms_norm_kernel(),
                      direct_rms_norm_kernel(Algorithm::one_shot),
                      direct_rms_norm_kernel(Algorithm::two_shot),
                      local_norm_kernel()};
  for (const DataType type : all_data_types) {
    if (!plan::is_common_reduction(type, Op::sum)) continue;
    for (const int ranks : {2, 4, 8}) {
      for (const bool is_whole : {true, false})
        kernels.push_back(fixed_rank_ll_kernel(type, ranks, is_whole));
      if (size_of(type) == 1) continue;
      kernels.push_back(fixed_rank_parts_kernel(type, ranks));
      for (const Protocol way : {Protocol::ll, Protocol::simple, Protocol::direct}) {
        for (const int steps : {1, 2})
          kernels.push_back(split_rms_norm_kernel(way, steps, type, ranks));
      }
    }
  }
  for (const void* kernel : kernels) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel),
          "load Allfold's kernels (was it built for this GPU? see CMAKE_CUDA_ARCHITECTURES)");
  }
}

/// The kernels must have been compiled with the wait, and a graph takes such a launch from 12.3 on.
bool supports_pdl() {
  int version = 0;
  cudaFuncAttributes attributes{};
  return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030 &&
         cudaFuncGetAttributes(&attributes, moves_kernel()) == cudaSuccess &&
         attributes.ptxVersion >= 90;
}

void launch_plainly(const void* kernel, unsigned blocks, unsigned threads, void** arguments,
                    cudaStream_t stream) {
  const cudaLaunchConfig_t config{blocks, threads, 0, stream, nullptr, 0};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

Launcher::Launcher(bool uses_pdl, std::vector<cudaStream_t> streams, std::uint64_t capture,
                   std::vector<Sequence*> sequences)
    : uses_pdl_(uses_pdl),
      streams_(std::move(streams)),
      capture_(capture),
      sequences_(std::move(sequences)) {
  const Event& join = sequences_.front()->join_;
  for (cudaStream_t other : std::span{streams_}.subspan(1)) {
    join.record(other);
    join.block(stream());
  }
  if (!is_captured()) check(cudaStreamGetId(stream(), &stream_id_), "use the stream");
  for (Sequence* sequence : sequences_) {
    if (is_captured()) {
      follows_wait_ |= sequence->enter_capture(stream(), capture);
    } else {
      sequence->enter(stream(), stream_id_);
    }
  }
}

void Launcher::finish() {
  const Event* end = nullptr;
  for (Sequence* sequence : sequences_)
    end =
        is_captured() ? &sequence->leave_capture(stream()) : &sequence->leave(stream(), stream_id_);
  for (cudaStream_t other : std::span{streams_}.subspan(1)) end->block(other);
}

void Launcher::keep(std::shared_ptr<const void> object, bool in_graph) {
  if (in_graph) sequences_.front()->keep_in_graph(stream(), object);
  kept_.push_back(std::move(object));
}

void Launcher::launch_ll(algorithms::GpuTask task) {
  launch_with(ll_kernel(task.choice.protocol == Protocol::ll128), task.channels,
              ll_threads_for(task), task);
}

void Launcher::launch_in_chain(const void* kernel, dim3 blocks, unsigned threads, void* argument,
                               algorithms::GpuTask& task, Predecessor kind) {
  Sequence& sequence = *sequences_.front();
  const bool is_own = sequences_.size() == 1;
  if (is_own && sequence.predecessor_capture_ == capture_) task.predecessor = sequence.predecessor_;
  launch(kernel, blocks, threads, &argument);
  if (!is_own) return;
  sequence.predecessor_ = kind;
  sequence.predecessor_capture_ = capture_;
}

void Launcher::launch_fixed_rank_ll(algorithms::GpuTask task) {
  const DataType type =
      task.kind() == CallKind::barrier ? DataType::float32 : task.at.signature.type();
  launch_in_chain(fixed_rank_ll_kernel(type, task.at.ranks(), algorithms::has_whole_vectors(task)),
                  task.channels, ll_threads_for(task), &task, task, Predecessor::fixed_rank_ll);
}

void Launcher::launch_zero_copy(algorithms::ZeroCopyTask zero_copy) {
  launch_in_chain(zero_copy_kernel(), zero_copy.task.channels, block_threads, &zero_copy,
                  zero_copy.task, Predecessor::zero_copy);
}

void Launcher::launch_short_parts(algorithms::ShortParts fixed) {
  algorithms::GpuTask& task = fixed.task;
  launch_in_chain(fixed_rank_parts_kernel(fixed.buffer_type, task.at.ranks()), task.channels,
                  ll_threads_for(task), &fixed, task, Predecessor::fixed_rank_ll);
}

void Launcher::launch_parts(algorithms::LoneParts lone) {
  launch_with(parts_kernel(), lone.task.channels, block_threads, lone);
}

void Launcher::launch_rms_norm(algorithms::NormTask fused) {
  algorithms::GpuTask& task = fused.task;
  const Predecessor kind = fused.makes_offer ? Predecessor::zero_copy : Predecessor::unknown;
  if (fused.row_channels != 0) {
    const Protocol way = fused.makes_offer ? Protocol::direct : task.choice.protocol;
    return launch_in_chain(
        split_rms_norm_kernel(way, fused.split_steps, fused.norm.type, task.at.ranks()),
        dim3(fused.row_channels, fused.norm.rows),
        way == Protocol::ll ? ll_threads_for(task) : task.chunk / plan::vector_bytes, &fused, task,
        kind);
  }
  launch_in_chain(fused.is_direct() ? direct_rms_norm_kernel(fused.algorithm) : rms_norm_kernel(),
                  task.channels, block_threads, &fused, task, kind);
}

void Launcher::wait_at(const std::uint64_t& word) {
  uses_pdl_ = false;
  ++entries_;
  const auto address = reinterpret_cast<CUdeviceptr>(&word);
  check(driver().wait_for_word(stream(), address, 1, CU_STREAM_WAIT_VALUE_EQ),
        "make the stream wait for other ranks");
}

std::shared_ptr<const PinnedPayload> Launcher::pack(std::span<const std::byte> work,
                                                    std::span<std::byte> room,
                                                    const std::byte*& uploaded) {
  if (work.size() <= room.size()) {
    uploaded = nullptr;
    std::memcpy(room.data(), work.data(), work.size());
    return nullptr;
  }
  if (work.size() > Sequence::upload_bytes) {
    auto pinned = pin_payload(sequences_.front()->gpu_, work);
    uploaded = pinned->data;
    if (is_captured()) keep(pinned, /*in_graph=*/true);
    return pinned;
  }
  std::byte* const memory = sequences_.front()->upload_;
  uploaded = memory;
  for (std::size_t done = 0; done < work.size(); done += Upload::capacity) {
    Upload upload{.to = memory + done, .bytes = {}};
    std::memcpy(upload.bytes, &work[done], std::min(Upload::capacity, work.size() - done));
    void* arguments[] = {&upload};
    launch(upload_kernel(), 1, block_threads, arguments);
  }
  return nullptr;
}

void Launcher::launch(const void* kernel, dim3 blocks, unsigned threads, void** arguments) {
  cudaLaunchAttribute pdl{};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const bool with_pdl = !std::exchange(follows_wait_, false) && uses_pdl_;
  const cudaLaunchConfig_t config{blocks, threads, 0, stream(), &pdl, with_pdl ? 1U : 0U};
  ++entries_;
  for (Sequence* sequence : sequences_) sequence->predecessor_ = Predecessor::unknown;
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace allfold::gpu
