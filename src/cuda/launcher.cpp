#include "cuda/launcher.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "algorithms/sprint.hpp"
#include "allfold/error.hpp"
#include "base/math.hpp"
#include "base/process.hpp"
#include "base/text.hpp"

namespace allfold::cuda {
namespace {

struct LiveSequences {
  std::mutex mutex;
  std::set<const Sequence*> all;
};

void record(cudaEvent_t event, cudaStream_t stream) {
  check(cudaEventRecord(event, stream), "record an event on the stream");
}

void wait(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event, 0), "order the stream after an event");
}

}  // namespace

void load_kernels() {
  std::vector kernels{tasks_kernel(),  express_kernel(false), express_kernel(true),
                      lent_kernel(),   reductions_kernel(),   moves_kernel(),
                      switch_kernel(), upload_kernel()};
  for (const DataType type : all_data_types) {
    if (!algorithms::is_common_reduction(type, Op::sum)) continue;
    for (const int ranks : {2, 4, 8}) kernels.push_back(sprint_kernel(type, ranks));
  }
  for (const void* kernel : kernels) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel),
          "load Allfold's kernels (was it built for this GPU? see CMAKE_CUDA_ARCHITECTURES)");
  }
}

/// The kernels must have been compiled with the wait, and a graph takes such a launch from 12.3 on.
bool can_start_early() {
  int version = 0;
  cudaFuncAttributes attributes{};
  return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030 &&
         cudaFuncGetAttributes(&attributes, moves_kernel()) == cudaSuccess &&
         attributes.ptxVersion >= 90;
}

std::uint64_t capture_of(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "use the stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

Event::Event() : event_(nullptr, driver().destroy_event) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  event_.reset(event);
}

Sequence::Sequence(std::byte* upload) : upload_(upload) {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  live.all.insert(this);
}

Sequence::~Sequence() {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  live.all.erase(this);
}

bool Sequence::all_at_rest() {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  return std::ranges::all_of(live.all, [](const Sequence* sequence) {
    return !sequence->ever_captured() && sequence->has_finished();
  });
}

bool Sequence::has_finished() const { return cudaEventQuery(last_.get()) != cudaErrorNotReady; }

bool Sequence::idle() const {
  const cudaError_t result = cudaEventQuery(last_.get());
  if (result == cudaErrorNotReady) return false;
  check(result, "finish the calls on the GPU");
  return true;
}

Launcher::Launcher(bool starts_early, std::vector<cudaStream_t> streams, std::uint64_t capture,
                   std::vector<Sequence*> sequences)
    : starts_early_(starts_early),
      streams_(std::move(streams)),
      capture_(capture),
      sequences_(std::move(sequences)) {
  cudaEvent_t joint = sequences_.front()->joint_.get();
  for (cudaStream_t other : std::span{streams_}.subspan(1)) {
    record(joint, other);
    wait(stream(), joint);
  }
  if (capture == 0) check(cudaStreamGetId(stream(), &stream_id_), "use the stream");
  for (const Sequence* sequence : sequences_) {
    // A graph can depend only on what was captured with it.
    const bool follows =
        capture != 0 ? capture == sequence->capture_ : stream_id_ != sequence->stream_;
    if (follows) wait(stream(), sequence->last(capture));
  }
}

void Launcher::finish() {
  for (Sequence* sequence : sequences_) {
    record(sequence->last(capture_), stream());
    if (capture_ != 0) {
      sequence->capture_ = capture_;
    } else {
      sequence->stream_ = stream_id_;
    }
  }
  for (cudaStream_t other : std::span{streams_}.subspan(1)) {
    wait(other, sequences_.front()->last(capture_));
  }
}

void Launcher::launch_express(algorithms::Task task) {
  // The headers have a warp to themselves, so that they travel beside the data.
  const bool wide = task.choice.protocol == Protocol::ll128;
  const unsigned threads =
      round_up(algorithms::data_lanes(task.chunk, wide, warp_threads), warp_threads) + warp_threads;
  void* arguments[] = {&task};
  const void* kernel = algorithms::can_sprint(task)
                           ? sprint_kernel(task.at.signature.type(), task.at.ranks())
                           : express_kernel(wide);
  launch(kernel, task.channels, threads, arguments);
}

void Launcher::launch_lent(algorithms::LentTask lent) {
  void* arguments[] = {&lent};
  launch(lent_kernel(), lent.task.channels, block_threads, arguments);
}

void Launcher::wait_at(const std::uint64_t& word) {
  starts_early_ = false;
  const auto address = reinterpret_cast<CUdeviceptr>(&word);
  check(driver().wait_for_word(stream(), address, 1, CU_STREAM_WAIT_VALUE_EQ),
        "make the stream wait for other ranks");
}

void Launcher::pack(std::span<const std::byte> work, Payload& payload) {
  if (work.size() <= Payload::capacity) {
    payload.uploaded = nullptr;
    std::memcpy(payload.bytes, work.data(), work.size());
    return;
  }
  if (work.size() > Sequence::upload_bytes) {
    throw ResourceError(concat("the group's calls take ", spell_bytes(work.size()),
                               " to describe, and the limit is ",
                               spell_bytes(Sequence::upload_bytes), ": split the group"));
  }
  std::byte* const memory = sequences_.front()->upload_;
  payload.uploaded = memory;
  for (std::size_t done = 0; done < work.size(); done += Upload::capacity) {
    Upload upload{.to = memory + done, .bytes = {}};
    std::memcpy(upload.bytes, &work[done], std::min(Upload::capacity, work.size() - done));
    void* arguments[] = {&upload};
    launch(upload_kernel(), 1, block_threads, arguments);
  }
}

void Launcher::launch(const void* kernel, dim3 blocks, unsigned threads, void** arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, 0, stream(), &early, starts_early_ ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace allfold::cuda
