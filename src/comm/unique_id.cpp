#include "bootstrap/launcher.hpp"
#include "bootstrap/listener.hpp"
#include "core/settings.hpp"
#include "multihost/backend.hpp"

namespace allfold {

// No launcher's variables say where the id's ranks will be, since another launcher may start them.
UniqueId UniqueId::generate() {
  const UniqueId id = generate_local();
  Settings settings;
  std::string head;
  try {
    settings = read_settings();
    head =
        bootstrap::head_of(bootstrap::find_job().value_or(bootstrap::LaunchedJob{}), settings).host;
  } catch (const InvalidArgumentError&) {
    // Set-up reports it.
  }
  try {
    return bootstrap::publish(id, settings, head);
  } catch (const ResourceError& error) {
    log_once(LogLevel::warn, concat("a unique id serves one host only: ", error.what()));
    return id;
  }
}

UniqueId UniqueId::from_address(std::string_view address) {
  const auto [host, port] = bootstrap::split_address(normalised(address), "the address ");
  if (port == 0 || host.empty()) {
    throw InvalidArgumentError(
        concat("the address ", trimmed(address), " is neither HOST:PORT nor [IPV6]:PORT"));
  }
  bootstrap::ServerAddress venue{.port = port};
  if (!bootstrap::names_loopback(host)) {
    venue.addresses = bootstrap::resolve(host);
    if (venue.addresses.empty())
      throw InvalidArgumentError(concat("the address ", trimmed(address), " names no known host"));
  }
  return bootstrap::id_for_address(concat(host, " ", port), venue);
}

void UniqueId::withdraw() const { bootstrap::remove_handler(*this); }

}  // namespace allfold
