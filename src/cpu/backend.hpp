// The CPU back end as the API sees it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "allfold/options.hpp"
#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "core/settings.hpp"
#include "cpu/buffer_check.hpp"
#include "health/team.hpp"

namespace allfold::cpu {

/// Collective among the team, whose ranks are those of `bootstrap`. `options` is filled in.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Team team,
                                      const Options& options, const Settings& settings,
                                      FindGpu find_gpu);

}  // namespace allfold::cpu
