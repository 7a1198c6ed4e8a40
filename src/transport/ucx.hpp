// UCX, found at run time so that the library loads without it.
#pragma once

#include <ucp/api/ucp.h>

#include <string>
#include <string_view>

#include "allfold/system.hpp"
#include "bootstrap/devices.hpp"
#include "core/settings.hpp"

namespace allfold::transport {

/// A send of this length or more ends once the kernel has it all. A shorter one is quicker, but if
/// the socket is full it ends with a copy in UCX, which would be lost with this process.
inline constexpr std::size_t zero_copy_bytes = 1280;

/// What Allfold keeps in each of UCX's requests.
struct UcxRequest {
  /// Its place in the list of those under way.
  std::size_t index;
  bool sends;
};

struct Ucx {
  /// Throws ResourceError: "UCX could not <action>: <reason>".
  void check(ucs_status_t status, std::string_view action) const;
  /// This process's context for the devices. It is kept until the process ends.
  [[nodiscard]] ucp_context_h context(const bootstrap::Devices& devices) const;

  UcxInfo info;
  decltype(&ucp_tag_recv_nbx) tag_recv_nbx;
  decltype(&ucp_tag_send_nbx) tag_send_nbx;
  decltype(&ucp_config_modify) config_modify;
  decltype(&ucp_config_read) config_read;
  decltype(&ucp_config_release) config_release;
  decltype(&ucp_dt_create_generic) dt_create_generic;
  decltype(&ucp_ep_close_nbx) ep_close_nbx;
  decltype(&ucp_ep_create) ep_create;
  decltype(&ucp_init_version) init_version;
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

/// The devices through which UCX serves `address`. Throws ResourceError if it cannot listen there.
bootstrap::Devices devices_of(const bootstrap::Address& address, bool any_ipv4,
                              const Settings& settings);

/// Throws ResourceError that says what to install.
const Ucx& load_ucx(const Settings& settings);

}  // namespace allfold::transport
