#include "transport/ucx.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "allfold/error.hpp"
#include "transport/transport.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

constexpr unsigned least_minor_version = 12;
constexpr const char* ucx_file = "libucp.so.0";
/// It ends each message about a UCX that is missing or too old.
constexpr const char* how_to_get_ucx =
    "install libucx0 (Debian, Ubuntu), ucx (conda-forge) or libucx-cu13 (PyPI), version 1.12 or "
    "later";

/// The file that `code` was loaded from.
std::string file_of(const void* code) {
  Dl_info info{};
  dladdr(code, &info);
  return std::filesystem::path(info.dli_fname).lexically_normal();
}

std::vector<std::filesystem::path> folders_of_packages() {
  std::vector<std::filesystem::path> folders;
  if (const char* prefix = secure_getenv("CONDA_PREFIX"); prefix != nullptr && *prefix != '\0')
    folders.emplace_back(concat(prefix, "/lib"));
  // In a wheel, this code is in site-packages/allfold/lib.
  const std::filesystem::path own = file_of(reinterpret_cast<const void*>(&folders_of_packages));
  folders.push_back(own.parent_path() / "../../libucx/lib");
  return folders;
}

/// The dynamic loader's own choice, else that of the active conda environment, else PyPI's package
/// beside Allfold's. The first comes first since it may be loaded already, and PyPI's last since it
/// has no RDMA. Throws ResourceError.
void* open_ucx_library() {
  constexpr int flags = RTLD_NOW | RTLD_NODELETE;
  if (void* library = dlopen(ucx_file, flags)) return library;
  std::string reasons = dlerror();
  for (const auto& folder : folders_of_packages()) {
    const std::filesystem::path file = folder / ucx_file;
    if (access(file.c_str(), F_OK) != 0) continue;
    if (void* library = dlopen(file.c_str(), flags)) return library;
    reasons += concat("; ", dlerror());
  }
  throw ResourceError(concat("ranks on several hosts need UCX (", reasons, "): ", how_to_get_ucx));
}

/// UCX reads some of its settings only from the environment, as it loads. The user's own win.
///
/// Other threads may be in `getenv`, under which `setenv` would free the array and `unsetenv` would
/// shift it. So each change puts a complete new array in its place, and nothing is ever freed.
class EnvironmentDefaults {
 public:
  EnvironmentDefaults(std::initializer_list<std::pair<const char*, const char*>> variables) {
    std::vector<char*> entries = environment();
    for (const auto& [name, value] : variables) {
      if (std::getenv(name) != nullptr) continue;
      added_.push_back(keep_for_ever(concat(name, "=", value)).data());
      entries.push_back(added_.back());
    }
    replace_environment(std::move(entries));
  }
  EnvironmentDefaults(const EnvironmentDefaults&) = delete;
  EnvironmentDefaults& operator=(const EnvironmentDefaults&) = delete;
  ~EnvironmentDefaults() {
    std::vector<char*> entries = environment();
    for (char* entry : added_) std::erase(entries, entry);
    replace_environment(std::move(entries));
  }

 private:
  template <class T>
  static T& keep_for_ever(T value) {
    static auto* const kept = new std::list<T>;
    return kept->emplace_back(std::move(value));
  }

  static std::vector<char*> environment() {
    std::vector<char*> entries;
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry)
      entries.push_back(*entry);
    return entries;
  }

  static void replace_environment(std::vector<char*> entries) {
    entries.push_back(nullptr);
    std::atomic_ref{environ}.store(keep_for_ever(std::move(entries)).data());
  }

  std::vector<char*> added_;
};

Ucx open_library(const Settings& settings) {
  // No signal handlers, no hooks in malloc and mmap, no printing, and no GPU runtime. The modules
  // for one host are not needed, and cma's probes (process_vm_writev, prctl) can be fatal.
  const EnvironmentDefaults defaults{
      {"UCX_ERROR_SIGNALS", ""},
      {"UCX_HANDLE_ERRORS", "none"},
      {"UCX_DEBUG_SIGNO", "0"},
      {"UCX_MEM_EVENTS", "n"},
      {"UCX_MEMTYPE_CACHE", "n"},
      {"UCX_MODULES", "^cuda,rocm,ze,fuse,cma,knem,xpmem"},
      {"UCX_VFS_ENABLE", "n"},
      {"UCX_LOG_LEVEL", settings.log == LogLevel::info ? "warn" : "fatal"}};
  void* library = open_ucx_library();
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr)
      throw ResourceError(concat("this UCX lacks ", name, ": ", how_to_get_ucx));
  };
  decltype(&ucp_get_version) get_version = nullptr;
  find(get_version, "ucp_get_version");
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  get_version(&major, &minor, &release);
  Ucx ucx{};
  ucx.info = {concat(major, ".", minor, ".", release),
              file_of(reinterpret_cast<const void*>(get_version))};
  if (major == 1 && minor < least_minor_version) {
    throw ResourceError(concat("UCX ", ucx.info.version, " in ", ucx.info.file, " is too old: ",
                               how_to_get_ucx, ", and put its folder first in LD_LIBRARY_PATH"));
  }
  find(ucx.tag_recv_nbx, "ucp_tag_recv_nbx");
  find(ucx.tag_send_nbx, "ucp_tag_send_nbx");
  find(ucx.config_modify, "ucp_config_modify");
  find(ucx.config_read, "ucp_config_read");
  find(ucx.config_release, "ucp_config_release");
  find(ucx.dt_create_generic, "ucp_dt_create_generic");
  find(ucx.ep_close_nbx, "ucp_ep_close_nbx");
  find(ucx.ep_create, "ucp_ep_create");
  find(ucx.init_version, "ucp_init_version");
  find(ucx.request_check_status, "ucp_request_check_status");
  find(ucx.request_cancel, "ucp_request_cancel");
  find(ucx.request_free, "ucp_request_free");
  find(ucx.worker_create, "ucp_worker_create");
  find(ucx.worker_destroy, "ucp_worker_destroy");
  find(ucx.ep_flush_nbx, "ucp_ep_flush_nbx");
  find(ucx.worker_get_address, "ucp_worker_get_address");
  find(ucx.worker_progress, "ucp_worker_progress");
  find(ucx.worker_release_address, "ucp_worker_release_address");
  find(ucx.status_string, "ucs_status_string");
  log_once(LogLevel::info, concat("UCX ", ucx.info.version, " carries the data between hosts"));
  return ucx;
}

}  // namespace

void Ucx::check(ucs_status_t status, std::string_view action) const {
  if (status != UCS_OK)
    throw ResourceError(concat("UCX could not ", action, ": ", status_string(status)));
}

ucp_context_h Ucx::context(const bootstrap::Devices& devices) const {
  // UCX prefers RDMA where that reaches the peer.
  std::string names = devices.interface;
  for (const std::string& device : devices.rdma) names += "," + device;
  const std::string families = devices.prefers_ipv6 ? "inet6,inet" : "inet,inet6";
  auto& [mutex, by_devices] = per_process<Guarded<std::map<std::string, ucp_context_h>>>();
  const std::lock_guard lock(mutex);
  ucp_context_h& context = by_devices[concat(names, " ", families)];
  if (context != nullptr) return context;

  ucp_config_t* config = nullptr;
  check(config_read(nullptr, nullptr, &config), "read its settings");
  const auto prefer = [&](const std::string& name, const std::string& value) {
    if (std::getenv(("UCX_" + name).c_str()) != nullptr) return;
    config_modify(config, name.c_str(), value.c_str());
    // Older releases know a transport's settings only without its prefix.
    constexpr std::string_view prefix = "TCP_";
    if (name.starts_with(prefix))
      config_modify(config, name.c_str() + prefix.size(), value.c_str());
  };
  prefer("NET_DEVICES", names);
  prefer("TCP_AF_PRIO", families);
  // Newer releases pass over bridges, though a host's only way out may be one.
  prefer("TCP_BRIDGE_ENABLE", "y");
  // Both need a handshake between the two ends, during which a death makes UCX 1.13 abort. Over
  // TCP a rendezvous saves no copy, and gossip looks after liveness.
  if (devices.rdma.empty()) prefer("RNDV_THRESH", "inf");
  // Over RDMA, only a send without a copy is known to have arrived.
  prefer("ZCOPY_THRESH", concat(devices.rdma.empty() ? zero_copy_bytes : 1));
  // Otherwise UCX turns interfaces on and off as they are used, and aborts if it has no descriptor.
  prefer("ADAPTIVE_PROGRESS", "n");
  prefer("KEEPALIVE_INTERVAL", "inf");
  // Ranks that share memory never get here, though network namespaces look like one host to UCX.
  prefer("TLS", "^sm,self");
  // A blocking connect waits minutes for a silent host, and aborts if the peer has just gone.
  prefer("TCP_CONN_NB", "y");
  prefer("TCP_TX_SEG_SIZE", "64K");
  // Each segment takes system calls at both ends. This holds a GPU's longest message and its
  // headers.
  prefer("TCP_RX_SEG_SIZE", "513K");
  // Otherwise every message over 1 KiB that finds no receive takes a whole segment.
  prefer("RX_MPOOL_SIZES", "128,2K,32K");
  ucp_params_t params{};
  params.field_mask =
      UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_REQUEST_SIZE;
  params.request_size = sizeof(UcxRequest);
  params.features = UCP_FEATURE_TAG;
  params.mt_workers_shared = 1;
  const ucs_status_t status = init_version(1, least_minor_version, &params, config, &context);
  config_release(config);
  if (status != UCS_OK && !bootstrap::is_listed_in_sysfs(devices.interface)) {
    throw ResourceError(concat(
        "UCX could not start on ", devices.interface,
        ", as /sys/class/net does not list it; in a network namespace, mount a sysfs of its own "
        "(`ip netns exec` does, or `unshare -m` and then `mount -t sysfs sysfs /sys`)"));
  }
  check(status, concat("start on ", names));
  return context;
}

const Ucx& load_ucx(const Settings& settings) {
  keep_standard_descriptors_taken();
  static const Ucx ucx = open_library(settings);
  static const std::uint64_t loader = process_token();
  if (loader != process_token()) {
    throw UsageError(
        "UCX does not work in a forked child of a process that has used it; start this rank with "
        "spawn or exec");
  }
  return ucx;
}

bootstrap::Devices devices_of(const bootstrap::Address& address, bool any_ipv4,
                              const Settings& settings) {
  const std::vector<bootstrap::Interface> all = bootstrap::interfaces();
  const auto found = std::ranges::find(all, address, &bootstrap::Interface::address);
  if (found == all.end())
    throw ResourceError(
        concat("no interface of this host has the address ", bootstrap::format_address(address)));
  bootstrap::Devices devices{bootstrap::device_of(*found), !any_ipv4,
                             bootstrap::allowed_rdma_devices(settings)};
  // `choose_address` returns another address than UCX's only if that one cannot be reached.
  const std::optional<bootstrap::Address> used = bootstrap::ucx_address_on(*found, all);
  const bool has_other_way = !devices.rdma.empty() || std::getenv("UCX_NET_DEVICES") != nullptr;
  if (used == address || bootstrap::is_loopback(address) || has_other_way) return devices;
  throw ResourceError(
      concat("the other hosts reach this one at ", bootstrap::format_address(address), " (",
             found->name, "), but UCX listens only at the first address of an interface",
             used ? concat(", and they cannot reach ", bootstrap::format_address(*used))
                  : " that is not an alias",
             "; make ", bootstrap::format_address(address),
             " the first address of an interface other than lo, or add routes to one"));
}

bool built() { return true; }

UcxInfo describe_ucx() { return load_ucx({}).info; }

}  // namespace allfold::transport
