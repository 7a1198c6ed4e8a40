// State that outlives `main`. libnccl.so.2 uses it too. It needs nothing of PyTorch.
#pragma once

#include <pthread.h>

namespace allfold::adapters {

/// The one `T` of this process. It is never destroyed, so threads and exit handlers may use it. A
/// forked child gets a fresh one, since a lock in the old one may be held for ever.
template <class T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace allfold::adapters
