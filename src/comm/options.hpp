// From the options that a caller passed to those in force.
#pragma once

#include <optional>

#include "allfold/options.hpp"
#include "core/settings.hpp"
#include "util/clock.hpp"

namespace allfold::comm {

/// `name`, or the default if there is none. An open index means `local_rank`'s GPU if there is
/// one, else the current GPU.
Device choose_device(std::optional<DeviceName> name, std::optional<int> local_rank = std::nullopt);

/// Throws unless this process can use the device.
void check_device(Device device);
void check_timeout(Seconds timeout);

/// Takes what `options` leaves open from `defaults`.
Options inherit(Options options, const Options& defaults);

/// Takes what `options` leaves open from the settings and the machine, and checks the result.
Options resolve(const Options& options, const Settings& settings);

}  // namespace allfold::comm
