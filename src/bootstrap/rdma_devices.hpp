// What the system says about RDMA devices: whether they can work, and how near they are to a GPU.
// A device is named with its port, such as "mlx5_0:1". Tests give another `root` of the file
// system.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/settings.hpp"

namespace allfold::bootstrap {

/// Why the device cannot work, or an empty text if nothing shows that.
std::string rdma_device_problem(const std::string& device, const std::filesystem::path& root = "/");

/// The same for this process's limit on locked memory, which registered memory counts against.
std::string locked_memory_problem();

struct NearestDevices {
  std::vector<std::string> devices;
  PciPath path = PciPath::system;
};

/// Those of `devices` that are nearest to the GPU at `bus_id`, such as "0000:1b:00.0". InfiniBand
/// comes before Ethernet at any distance, since one does not reach the other.
NearestDevices nearest_rdma_devices(const std::vector<std::string>& devices,
                                    const std::string& bus_id,
                                    const std::filesystem::path& root = "/");

/// The share of the `index`th of `ranks` ranks that have the same nearest devices. It is never
/// empty, and every device is in some share.
std::vector<std::string> share_of_devices(const std::vector<std::string>& devices,
                                          std::size_t index, std::size_t ranks);

}  // namespace allfold::bootstrap
