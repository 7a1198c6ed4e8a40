// The process group around a back end that serves all of the group's devices.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "work.hpp"

namespace allfold::pytorch {

/// PyTorch's own group calls every outside back end "custom", in DDP's logs for one, and may
/// refuse it sequence numbers. Python sees this as a plain ProcessGroup, which is the only kind
/// that it coalesces for.
///
/// The dispatcher takes longer than a short call on the CPU does, so the usual short calls go past
/// it whenever it would only hand them on.
class NamedGroup final : public c10d::ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;
  const std::string getBackendName() const override { return "allfold"; }
  std::uint64_t getSequenceNumberForGroup() override {
    return getDefaultBackend()->getSequenceNumberForGroup();
  }
  // NOLINTNEXTLINE(modernize-use-override): only the older releases have it.
  void setSequenceNumberForGroup() {}

  WorkPtr allreduce(std::vector<at::Tensor>& tensors,
                    const c10d::AllreduceOptions& options) override {
    if (needs_dispatcher(tensors)) return ProcessGroup::allreduce(tensors, options);
    return getBackend(c10::kCPU)->allreduce(tensors, options);
  }

  WorkPtr send(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    if (needs_dispatcher(tensors)) return ProcessGroup::send(tensors, peer, tag);
    return getBackend(c10::kCPU)->send(tensors, peer, tag);
  }

  WorkPtr recv(std::vector<at::Tensor>& tensors, int peer, int tag) override {
    if (needs_dispatcher(tensors)) return ProcessGroup::recv(tensors, peer, tag);
    return getBackend(c10::kCPU)->recv(tensors, peer, tag);
  }

 private:
  /// Profilers, autograd, compiled graphs, dispatch modes and tensor subclasses all do.
  static bool needs_dispatcher(const std::vector<at::Tensor>& tensors) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet plain{Key::CPU, Key::BackendSelect, Key::ADInplaceOrView,
                                        Key::AutogradCPU, Key::AutocastCPU};
    if (tensors.size() != 1 || !tensors[0].is_cpu() || tensors[0].requires_grad()) return true;
    const c10::DispatchKeySet of_thread = c10::impl::tls_local_dispatch_key_set().included_;
    return !plain.isSupersetOf(tensors[0].key_set() | of_thread) || at::hasCallbacks() ||
           c10d::allow_inflight_collective_as_graph_input();
  }
};

}  // namespace allfold::pytorch
