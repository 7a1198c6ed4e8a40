#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "util/process.hpp"

namespace allfold::gpu {

/// The one `T` that the ranks in this process share for a communicator's `team_id` and a `part` of
/// it. The first to ask makes it from `arguments`, and the last to let go destroys it.
template <class T, class... Arguments>
std::shared_ptr<T> once_in_process(std::uint64_t team_id, int part, Arguments&&... arguments) {
  struct Made {
    std::mutex mutex;
    std::map<std::pair<std::uint64_t, int>, std::weak_ptr<T>> objects;
  };
  auto& made = per_process<Made>();
  const std::lock_guard lock(made.mutex);
  std::erase_if(made.objects, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<T>& entry = made.objects[{team_id, part}];
  std::shared_ptr<T> object = entry.lock();
  if (!object) entry = object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
  return object;
}

}  // namespace allfold::gpu
