#include "base/settings.hpp"
#include "control/launcher.hpp"
#include "net/entry.hpp"
#include "net/switchboard.hpp"

namespace allfold {

// No launcher's variables say where the id's ranks will be, since another launcher may start them.
UniqueId UniqueId::generate() {
  const UniqueId id = generate_local();
  Settings settings;
  std::string head;
  try {
    settings = read_settings();
    head = net::head_of(control::find_job().value_or(control::Job{}), settings).host;
  } catch (const InvalidArgumentError&) {
    // Set-up reports it.
  }
  try {
    return net::publish(id, settings, head);
  } catch (const ResourceError& error) {
    log_once(LogLevel::warn, concat("a unique id serves one host only: ", error.what()));
    return id;
  }
}

UniqueId UniqueId::from_address(std::string_view address) {
  const auto [host, port] = net::split_address(normalised(address), "the address ");
  if (port == 0 || host.empty()) {
    throw InvalidArgumentError(
        concat("the address ", trimmed(address), " is neither HOST:PORT nor [IPV6]:PORT"));
  }
  control::Venue venue{.port = port};
  if (!net::names_loopback(host)) {
    venue.addresses = net::resolve(host);
    if (venue.addresses.empty())
      throw InvalidArgumentError(concat("the address ", trimmed(address), " names no known host"));
  }
  return control::id_for_address(concat(host, " ", port), venue);
}

void UniqueId::withdraw() const { net::close_office(*this); }

}  // namespace allfold
