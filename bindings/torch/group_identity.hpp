// A process group as PyTorch's tools name it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace allfold::pytorch {

struct GroupIdentity {
  /// What Allfold's errors and tools call it.
  [[nodiscard]] std::string label() const {
    return description.empty() || description == "undefined" ? name : description;
  }

  std::string name;
  std::string description;
  /// Its members' ranks in the default group, or their own if it is standalone.
  std::vector<std::int64_t> ranks;
  /// PyTorch has no record of it.
  bool is_standalone = false;
  /// Another back end serves one of its devices, and numbers its own calls.
  bool is_shared = false;
  /// The back end fills in the rest. This counts the groups of the process.
  std::uint64_t id = 0;
  int rank = 0;
};

}  // namespace allfold::pytorch
