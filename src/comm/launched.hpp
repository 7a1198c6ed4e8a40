// Joining the job that a launcher has started.
#pragma once

#include <functional>

#include "base/settings.hpp"
#include "comm/member.hpp"
#include "control/launcher.hpp"

namespace allfold::comm {

/// What sets a member up as this process's rank. Throws at once if that cannot be done safely.
std::function<void(Member&)> prepare_to_join(const control::Job& job, const Settings& settings);

}  // namespace allfold::comm
