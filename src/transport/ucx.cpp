#include "transport/ucx.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <vector>

#include "allfold/error.hpp"
#include "transport/transport.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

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
      {"UCX_MODULES", "^cuda,gda,rocm,ze,fuse,cma,knem,xpmem"},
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
  ucx.minor_version = minor;
  if (major == 1 && minor < least_minor_version) {
    throw ResourceError(concat("UCX ", ucx.info.version, " in ", ucx.info.file, " is too old: ",
                               how_to_get_ucx, ", and put its folder first in LD_LIBRARY_PATH"));
  }
  find(ucx.tag_recv_nbx, "ucp_tag_recv_nbx");
  find(ucx.tag_send_nbx, "ucp_tag_send_nbx");
  find(ucx.config_modify, "ucp_config_modify");
  find(ucx.config_read, "ucp_config_read");
  find(ucx.config_release, "ucp_config_release");
  find(ucx.context_query, "ucp_context_query");
  find(ucx.dt_create_generic, "ucp_dt_create_generic");
  find(ucx.ep_close_nbx, "ucp_ep_close_nbx");
  find(ucx.ep_create, "ucp_ep_create");
  find(ucx.init_version, "ucp_init_version");
  find(ucx.mem_map, "ucp_mem_map");
  find(ucx.mem_unmap, "ucp_mem_unmap");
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

bool built() { return true; }

UcxInfo describe_ucx() { return load_ucx({}).info; }

}  // namespace allfold::transport
