// Barriers, which also complete the collectives before them.
#include "backend.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

/// What Gloo says of a monitored barrier that fails, since programs search errors for it.
std::string in_words_of_gloo(const Error& error, int rank, Milliseconds timeout,
                             bool names_all_ranks) {
  const std::vector<int>& late = error.ranks();
  if (rank != 0) {
    return c10::str("Rank ", rank, " successfully reached monitoredBarrier, but received errors ",
                    "while waiting for send/recv from rank 0");
  }
  if (late.empty() || timeout == Milliseconds::zero())
    return c10::str("Rank 0 timed out in monitoredBarrier after ", timeout.count(), " ms");
  return c10::str(
      "[Rank 0]: ", names_all_ranks ? "Ranks " + c10::Join(", ", late) : c10::str("Rank ", late[0]),
      " failed to pass monitoredBarrier in ", timeout.count(), " ms");
}

}  // namespace

WorkPtr AllfoldBackend::run_barrier(bool async, Milliseconds timeout) {
  return run({c10d::OpType::BARRIER, "barrier", {}, {}, async, timeout},
             [](Staging&) { return [](Communicator& comm, Stream) { comm.barrier(); }; });
}

void AllfoldBackend::finish_gpu_work(std::optional<c10::Device> device) {
  if (!is_gloo_) translating([&] { gpu_->synchronize(device); });
}

WorkPtr AllfoldBackend::barrier(const c10d::BarrierOptions& options) {
  finish_gpu_work(options.device);
  return run_barrier(options.asyncOp, options.timeout);
}

/// Allfold's own text names all the ranks that are late.
void AllfoldBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  const Milliseconds asked =
      options.timeout < Milliseconds::zero() ? timeout_.load() : options.timeout;
  // With Gloo, only rank 0 keeps the time.
  const Milliseconds timeout =
      is_gloo_ && rank_ != 0 ? std::max(asked, timeout_.load()) : std::max(asked, Milliseconds{1});
  finish_gpu_work(options.device);
  try {
    run_barrier(false, timeout);
  } catch (const c10::DistBackendError&) {
    const std::optional<Error> error = collectives_->communicator().error();
    if (!error || (!is_gloo_ && rank_ != 0)) throw;
    if (error->kind() != ErrorKind::timeout && error->kind() != ErrorKind::peer_lost) throw;
    const std::string note = "\n" + in_words_of_gloo(*error, rank_, asked, wait_all_ranks);
    std::rethrow_exception(translate(std::make_exception_ptr(*error), note));
  }
}

}  // namespace allfold::pytorch
