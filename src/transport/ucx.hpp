// UCX, found at run time so that the library loads without it.
#pragma once

#include <ucp/api/ucp.h>

#include <compare>
#include <string>
#include <string_view>

#include "allfold/system.hpp"
#include "core/settings.hpp"

namespace allfold::transport {

inline constexpr unsigned least_minor_version = 12;

/// Over TCP, a send of this length or more ends once the kernel has it all. A shorter one is
/// quicker, but if the socket is full it ends with a copy in UCX, which would be lost with this
/// process.
inline constexpr std::size_t zero_copy_bytes = 1280;

/// What Allfold keeps in each of UCX's requests.
struct UcxRequest {
  /// Its place in the list of those under way.
  std::size_t index;
  int peer;
  bool sends;
};

/// What carries a rank's data to other hosts.
struct UcxDevices {
  auto operator<=>(const UcxDevices&) const = default;

  /// Interfaces or else RDMA devices, with commas between them.
  std::string names;
  bool is_rdma = false;
  /// Whether to use an interface's IPv6 address even if it has an IPv4 one.
  bool prefers_ipv6 = false;
  /// Whether the RDMA devices are to read and write GPU memory, which takes UCX's CUDA module.
  bool reaches_gpus = false;
};

struct Ucx {
  /// Throws ResourceError: "UCX could not <action>: <reason>".
  void check(ucs_status_t status, std::string_view action) const;
  /// This process's context for the devices. It is kept until the process ends.
  [[nodiscard]] ucp_context_h context(const UcxDevices& devices) const;
  /// Whether a context for `reaches_gpus` is worth trying. It loads nothing.
  [[nodiscard]] bool has_cuda_module() const;
  [[nodiscard]] bool knows_gpu_memory(ucp_context_h context) const;

  UcxInfo info;
  unsigned minor_version;
  decltype(&ucp_tag_recv_nbx) tag_recv_nbx;
  decltype(&ucp_tag_send_nbx) tag_send_nbx;
  decltype(&ucp_config_modify) config_modify;
  decltype(&ucp_config_read) config_read;
  decltype(&ucp_config_release) config_release;
  decltype(&ucp_context_query) context_query;
  decltype(&ucp_dt_create_generic) dt_create_generic;
  decltype(&ucp_ep_close_nbx) ep_close_nbx;
  decltype(&ucp_ep_create) ep_create;
  decltype(&ucp_init_version) init_version;
  decltype(&ucp_mem_map) mem_map;
  decltype(&ucp_mem_unmap) mem_unmap;
  decltype(&ucp_request_check_status) request_check_status;
  decltype(&ucp_request_cancel) request_cancel;
  decltype(&ucp_request_free) request_free;
  decltype(&ucp_worker_create) worker_create;
  decltype(&ucp_worker_destroy) worker_destroy;
  decltype(&ucp_ep_flush_nbx) ep_flush_nbx;
  decltype(&ucp_worker_get_address) worker_get_address;
  decltype(&ucp_worker_progress) worker_progress;
  decltype(&ucp_worker_release_address) worker_release_address;
  decltype(&ucs_status_string) status_string;
};

/// Whether the user's variables leave in place the protocols that never copy a long message. A
/// receive in GPU memory relies on that at both ends.
bool keeps_rdma_protocols();

/// Throws ResourceError that says what to install.
const Ucx& load_ucx(const Settings& settings);

}  // namespace allfold::transport
