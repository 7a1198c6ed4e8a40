// A communicator as a process group uses it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "allfold/communicator.hpp"
#include "staging.hpp"

namespace allfold::pytorch {

using Milliseconds = std::chrono::milliseconds;

/// One of PyTorch's calls.
struct Operation {
  c10d::OpType type;
  /// For the profiler.
  const char* title;
  at::TensorList inputs;
  /// What its future holds.
  at::TensorList outputs;
  bool async = true;
  /// The group's own, unless this is positive.
  Milliseconds timeout{};

  [[nodiscard]] c10::Device device() const {
    if (!inputs.empty()) return inputs[0].device();
    return outputs.empty() ? c10::Device(c10::kCPU) : outputs[0].device();
  }
};

/// Stages an operation's tensors and makes Allfold's calls for it.
using Calls = c10::function_ref<void(Communicator&, Staging&, Stream)>;

/// This rank's place in a group, and what the group's communicators have in common.
struct Seat {
  /// The first rank to ask chooses the id. So nobody waits in the store, and it is Allfold's set-up
  /// that names a rank which never comes.
  [[nodiscard]] UniqueId id_for(const std::string& name) const {
    const UniqueId own = UniqueId::generate();
    const UniqueId first = UniqueId::from_hex(store->compareSet(prefix + name, "", own.hex()));
    if (first != own) own.withdraw();
    return first;
  }

  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::atomic<Milliseconds> timeout;
  /// Of its keys in the store.
  std::string prefix = "allfold/";
};

struct Link {
  void use_timeout(Milliseconds wanted) {
    if (timeout.exchange(wanted) != wanted) comm.set_timeout(wanted);
  }

  Communicator comm;
  /// PyTorch's calls may come from any thread.
  std::mutex turn;
  std::atomic<Milliseconds> timeout{};
};

}  // namespace allfold::pytorch
