#include "base/settings.hpp"
#include "control/launcher.hpp"
#include "net/entry.hpp"
#include "net/switchboard.hpp"

namespace allfold {

UniqueId UniqueId::generate() {
  const UniqueId id = generate_local();
  Settings settings;
  try {
    settings = read_settings();
    const std::optional<control::Job> job = control::find_job();
    if (job && !job->spans_hosts && (!job->id || control::venue_of(*job->id).port == 0) &&
        settings.interface.empty())
      return id;
  } catch (const InvalidArgumentError&) {
    // Set-up reports it.
  }
  try {
    return net::publish(id, settings);
  } catch (const ResourceError& error) {
    log_once(LogLevel::warn, concat("a unique id serves one host only: ", error.what()));
    return id;
  }
}

void UniqueId::withdraw() const { net::close_office(*this); }

}  // namespace allfold
