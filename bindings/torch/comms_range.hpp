// The profiler's `record_param_comms` range, from which trace analysers take a call's group,
// number and size.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

#include "group_identity.hpp"
#include "operation.hpp"

namespace allfold::pytorch {

class CommsRange {
 public:
  /// It does nothing unless a profiler runs.
  CommsRange(const GroupIdentity& group, const TorchOperation& operation) {
    if (at::hasCallbacks()) open(group, operation);
  }

 private:
  struct OpenRange {
    explicit OpenRange(std::shared_ptr<c10::DebugInfoBase> details)
        : details(c10::DebugInfoKind::PARAM_COMMS_INFO, std::move(details)) {}

    /// The profiler reads these at both ends of the range.
    c10::DebugInfoGuard details;
    at::RecordFunction range{at::RecordScope::FUNCTION};
  };

  void open(const GroupIdentity& group, const TorchOperation& operation);

  std::unique_ptr<OpenRange> open_;
};

}  // namespace allfold::pytorch
