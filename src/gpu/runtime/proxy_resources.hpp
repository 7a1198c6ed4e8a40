// Set-up of a GPU rank's way to other hosts: the memory that its kernels share with the proxy.
#pragma once

#include <memory>

#include "gpu/launch/schedules.hpp"
#include "gpu/runtime/remote_hosts.hpp"
#include "gpu/runtime/resources.hpp"

namespace allfold::gpu {

class ProxyResources {
 public:
  /// Collective among the communicator's ranks, with the GPU current. It starts `remote`.
  ProxyResources(bootstrap::Bootstrap& bootstrap, const GpuDevice& gpu, const RankResources& local,
                 std::unique_ptr<RemoteHosts> remote, const Options& options,
                 const Settings& settings);

  [[nodiscard]] RemoteHosts& remote() const { return *remote_; }
  [[nodiscard]] algorithms::Schedules& schedules() const { return *schedules_; }
  /// Whether every host has its scratch memory on its GPUs, so that all have some to suspend.
  [[nodiscard]] bool all_use_gpu_memory() const { return all_use_gpu_memory_; }

 private:
  std::shared_ptr<std::byte> pinned_, on_gpu_;
  /// Declared after the memory that it uses, so that it is destroyed first.
  std::unique_ptr<RemoteHosts> remote_;
  std::unique_ptr<algorithms::Schedules> schedules_;
  bool all_use_gpu_memory_ = true;
};

}  // namespace allfold::gpu
