#include "bootstrap/rdma_devices.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <system_error>

#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

namespace fs = std::filesystem;

/// Empty if the file cannot be read.
std::string first_line_of(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file) >> std::ws, line);
  return line;
}

std::string name_without_port(const std::string& device) {
  return device.substr(0, device.find(':'));
}

fs::path folder_of_device(const std::string& device, const fs::path& root) {
  return root / "sys/class/infiniband" / name_without_port(device);
}

fs::path folder_of_port(const std::string& device, const fs::path& root) {
  return folder_of_device(device, root) / "ports" / device.substr(device.find(':') + 1);
}

bool has_gid(const fs::path& port) {
  std::error_code ignored;
  return std::any_of(fs::directory_iterator(port / "gids", ignored), {}, [](const auto& gid) {
    return first_line_of(gid.path()).find_first_not_of("0:") != std::string::npos;
  });
}

std::string access_problem(const std::string& device, const fs::path& root) {
  std::error_code ignored;
  for (const auto& verbs : fs::directory_iterator(root / "sys/class/infiniband_verbs", ignored)) {
    if (first_line_of(verbs.path() / "ibdev") != name_without_port(device)) continue;
    const fs::path file = root / "dev/infiniband" / verbs.path().filename();
    if (access(file.c_str(), R_OK | W_OK) == 0) return {};
    const std::string reason = std::generic_category().message(errno);
    return concat(device, " needs ", file.string(), " (", reason, ")");
  }
  return concat(device, " has no verbs interface (the kernel's ib_uverbs module)");
}

/// Where a device is: the host bridge, the PCI bridges below that, and the device itself.
struct PciPlace {
  explicit PciPlace(const fs::path& device) : numa_node(first_line_of(device / "numa_node")) {
    std::error_code ignored;
    for (const fs::path& part : fs::canonical(device, ignored)) {
      // Host bridges have names such as "pci0000:16".
      if (!chain.empty() || (part.string().starts_with("pci") && part.string().find(':') == 7))
        chain.push_back(part);
    }
  }

  std::vector<std::string> chain;
  std::string numa_node;
};

/// The second value tells apart paths through switches.
std::pair<PciPath, std::ptrdiff_t> pci_distance(const PciPlace& one, const PciPlace& other) {
  const auto [ours, theirs] = std::ranges::mismatch(one.chain, other.chain);
  const std::ptrdiff_t shared = ours - one.chain.begin();
  if (shared > 1) {
    // Below a switch's upstream port come a downstream port and the device.
    const std::ptrdiff_t down = one.chain.end() - ours;
    const std::ptrdiff_t across = other.chain.end() - theirs;
    return {std::max(down, across) <= 2 ? PciPath::one_switch : PciPath::switches, down + across};
  }
  const bool is_on_one_node =
      parse_number<int>(one.numa_node).value_or(-1) >= 0 && one.numa_node == other.numa_node;
  return {shared == 1 || is_on_one_node ? PciPath::host_bridge : PciPath::system, 0};
}

}  // namespace

std::string rdma_device_problem(const std::string& device, const fs::path& root) {
  const StandardDescriptorGuard guard;
  const fs::path port = folder_of_port(device, root);
  // Such as "4: ACTIVE".
  if (const std::string state = first_line_of(port / "state"); !state.ends_with("ACTIVE"))
    return concat("port ", device, " is not active (", state.substr(state.find(' ') + 1), ")");
  if (!has_gid(port)) return concat("port ", device, " has no GID");
  return access_problem(device, root);
}

std::string locked_memory_problem() {
  // UCX's own buffers and a communicator's scratch memory take up to half of this.
  constexpr std::size_t needed_bytes = 512 << 20;
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur >= needed_bytes) return {};
  // CAP_IPC_LOCK lifts the limit, but only outside user namespaces, so this asks the kernel. Pages
  // without access are counted against the limit, and never allocated.
  void* trial = mmap(nullptr, needed_bytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_LOCKED, -1, 0);
  if (trial == MAP_FAILED) {
    return concat("`ulimit -l` allows ", limit.rlim_cur >> 10U,
                  " KiB of locked memory, and RDMA needs ", needed_bytes >> 10U);
  }
  munmap(trial, needed_bytes);
  return {};
}

NearestDevices nearest_rdma_devices(const std::vector<std::string>& devices,
                                    const std::string& bus_id, const fs::path& root) {
  if (devices.empty()) return {};
  const StandardDescriptorGuard guard;
  // CUDA writes it in capitals.
  const PciPlace gpu(root / "sys/bus/pci/devices" / normalised(bus_id));
  std::map<std::pair<bool, std::pair<PciPath, std::ptrdiff_t>>, std::vector<std::string>> sorted;
  for (const std::string& device : devices) {
    const bool is_ethernet =
        first_line_of(folder_of_port(device, root) / "link_layer") == "Ethernet";
    const PciPlace nic(folder_of_device(device, root) / "device");
    sorted[{is_ethernet, pci_distance(gpu, nic)}].push_back(device);
  }
  const auto& [distance, nearest] = *sorted.begin();
  return {nearest, distance.second.first};
}

std::vector<std::string> share_of_devices(const std::vector<std::string>& devices,
                                          std::size_t index, std::size_t ranks) {
  std::vector<std::string> share;
  for (index %= devices.size(); index < devices.size(); index += ranks)
    share.push_back(devices[index]);
  return share;
}

}  // namespace allfold::bootstrap
