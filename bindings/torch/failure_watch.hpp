// Whether a call of this process has failed. allfold/torch/_failure_dump.py asks.
#pragma once

#include <memory>

#include "allfold/error.hpp"

namespace allfold::pytorch {

class GpuOperations;

/// It ignores what the program has brought about itself: a refusal or an abort.
void note_failure(ErrorKind kind);
/// A GPU call fails with no thread in it, so `take_failure` has to look.
void watch_for_failure(std::weak_ptr<GpuOperations> operations);
/// Whether there has been a failure since the last time.
bool take_failure();

}  // namespace allfold::pytorch
