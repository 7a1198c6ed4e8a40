// How UCX is configured, for TCP and for RDMA.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "allfold/error.hpp"
#include "bootstrap/devices.hpp"
#include "transport/transport.hpp"
#include "transport/ucx.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

/// From here on UCX selects among protocols that can be ruled out one by one.
constexpr unsigned minor_version_with_protocols = 16;

bool is_set_by_user(std::string_view name) {
  return std::getenv(concat("UCX_", name).c_str()) != nullptr;
}

class UcxConfiguration {
 public:
  explicit UcxConfiguration(const Ucx& ucx) : ucx_(ucx), config_(nullptr, ucx.config_release) {
    ucp_config_t* config = nullptr;
    ucx.check(ucx.config_read(nullptr, nullptr, &config), "read its settings");
    config_.reset(config);
  }

  [[nodiscard]] ucp_config_t* get() const { return config_.get(); }

  void set(const std::string& name, const std::string& value) const {
    ucx_.config_modify(get(), name.c_str(), value.c_str());
    // Older releases know a transport's settings only without its prefix.
    constexpr std::string_view prefix = "TCP_";
    if (name.starts_with(prefix))
      ucx_.config_modify(get(), name.c_str() + prefix.size(), value.c_str());
  }
  /// The user's own variable wins.
  void prefer(const std::string& name, const std::string& value) const {
    if (!is_set_by_user(name)) set(name, value);
  }

 private:
  const Ucx& ucx_;
  std::unique_ptr<ucp_config_t, decltype(Ucx::config_release)> config_;
};

void configure_tcp(const UcxConfiguration& config, const UcxDevices& devices) {
  config.prefer("TLS", "tcp");
  config.prefer("TCP_AF_PRIO", devices.prefers_ipv6 ? "inet6,inet" : "inet,inet6");
  // Newer releases pass over bridges, though a host's only way out may be one.
  config.prefer("TCP_BRIDGE_ENABLE", "y");
  // A rendezvous saves no copy here. It needs a handshake between the two ends, during which a
  // death makes UCX 1.13 abort.
  config.prefer("RNDV_THRESH", "inf");
  config.prefer("ZCOPY_THRESH", concat(zero_copy_bytes));
  // A blocking connect waits minutes for a silent host, and aborts if the peer has just gone.
  config.prefer("TCP_CONN_NB", "y");
  config.prefer("TCP_TX_SEG_SIZE", "64K");
  // Each segment takes system calls at both ends. This holds a GPU's longest message and its
  // headers.
  config.prefer("TCP_RX_SEG_SIZE", "513K");
  // Otherwise every message over 1 KiB that finds no receive takes a whole segment.
  config.prefer("RX_MPOOL_SIZES", "128,2K,32K");
}

void configure_rdma(const UcxConfiguration& config, const UcxDevices& devices, const Ucx& ucx) {
  // With no other device to choose from, whatever arrives has come over RDMA.
  config.set("SHM_DEVICES", "");
  config.set("SELF_DEVICES", "");
  // Only with cuda_copy does UCX know GPU memory, and register it as a dma-buf.
  config.prefer("TLS", devices.reaches_gpus ? "ib,cuda_copy" : "ib");
  // Only a send without a copy is known to have arrived.
  config.prefer("ZCOPY_THRESH", "1");
  // A long message moves only once its receive has been posted. So it never passes through UCX's
  // buffers, from which only CUDA could copy it to a GPU.
  config.prefer("RNDV_THRESH", concat(most_copied_bytes + 1));
  // The sender's NIC writes it. After a read, the sender would need a last word from a receiver
  // that may have finished and left.
  if (ucx.minor_version >= minor_version_with_protocols) {
    config.prefer("RNDV_SCHEME", "put_zcopy");
  } else {
    // With that scheme these releases ignore the sender's registration, so this rules reads out.
    config.prefer("RC_MAX_GET_ZCOPY", "1");
  }
  // These protocols would copy GPU memory through CUDA if the NIC could not reach it. Without them
  // the self-test fails instead.
  if (devices.reaches_gpus) config.prefer("PROTOS", "^rndv/am/*,*mtype,*ppln");
}

std::filesystem::path cuda_module_of(const Ucx& ucx) {
  return std::filesystem::path(ucx.info.file).parent_path() / "ucx/libuct_cuda.so.0";
}

}  // namespace

bool keeps_rdma_protocols() {
  constexpr std::array names{"TLS", "RNDV_THRESH", "RNDV_SCHEME", "PROTO_ENABLE", "PROTOS"};
  return std::ranges::none_of(names, is_set_by_user);
}

bool Ucx::has_cuda_module() const {
  std::error_code ignored;
  return minor_version >= minor_version_with_protocols &&
         std::filesystem::exists(cuda_module_of(*this), ignored);
}

bool Ucx::knows_gpu_memory(ucp_context_h context) const {
  ucp_context_attr_t facts{};
  facts.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return context_query(context, &facts) == UCS_OK &&
         (facts.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

ucp_context_h Ucx::context(const UcxDevices& devices) const {
  auto& [mutex, by_devices] = per_process<Guarded<std::map<UcxDevices, ucp_context_h>>>();
  const std::lock_guard lock(mutex);
  if (const auto found = by_devices.find(devices); found != by_devices.end()) return found->second;

  // UCX loads its modules only once, and was then kept from this one. It adds itself to UCX's list.
  if (devices.reaches_gpus && !is_set_by_user("MODULES") &&
      dlopen(cuda_module_of(*this).c_str(), RTLD_LAZY | RTLD_NODELETE) == nullptr)
    throw ResourceError(concat("UCX could not load its CUDA module: ", dlerror()));
  const UcxConfiguration config(*this);
  config.set("NET_DEVICES", devices.names);
  // Otherwise UCX turns interfaces on and off as they are used, and aborts if it has no descriptor.
  config.prefer("ADAPTIVE_PROGRESS", "n");
  // It needs a handshake, like a rendezvous, and gossip looks after liveness.
  config.prefer("KEEPALIVE_INTERVAL", "inf");
  if (devices.is_rdma) {
    configure_rdma(config, devices, *this);
  } else {
    configure_tcp(config, devices);
  }
  ucp_params_t params{};
  params.field_mask =
      UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_REQUEST_SIZE;
  params.request_size = sizeof(UcxRequest);
  params.features = UCP_FEATURE_TAG;
  params.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  const ucs_status_t status = init_version(1, least_minor_version, &params, config.get(), &context);
  if (status == UCS_ERR_NO_DEVICE && devices.is_rdma) {
    throw ResourceError(concat("UCX ", info.version, " in ", info.file,
                               " opens no RDMA transport on ", devices.names,
                               "; it may lack its verbs module or the device's driver",
                               is_set_by_user("TLS") ? ", or UCX_TLS may allow none" : ""));
  }
  if (status != UCS_OK && !devices.is_rdma && !is_set_by_user("NET_DEVICES") &&
      !bootstrap::is_listed_in_sysfs(devices.names)) {
    throw ResourceError(concat(
        "UCX could not start on ", devices.names,
        ", as /sys/class/net does not list it; in a network namespace, mount a sysfs of its own "
        "(`ip netns exec` does, or `unshare -m` and then `mount -t sysfs sysfs /sys`)"));
  }
  check(status, concat("start on ", devices.names,
                       is_set_by_user("TLS") ? " with what UCX_TLS allows" : ""));
  return by_devices[devices] = context;
}

}  // namespace allfold::transport
