// State that is still there when an exit handler or a static destructor calls the library.
#pragma once

#include <pthread.h>

#include <climits>

#include "../torch/per_process.hpp"

namespace allfold::nccl {

using adapters::per_process;

/// Unlike a `thread_local`, it is destroyed only when its thread ends, and not by `exit`.
template <class T>
T& per_thread() {
  thread_local constinit T* instance = nullptr;
  if (instance != nullptr) [[likely]] {
    return *instance;
  }
  static const pthread_key_t key = [] {
    pthread_key_t made = PTHREAD_KEYS_MAX;
    pthread_key_create(&made, [](void* value) {
      instance = nullptr;
      delete static_cast<T*>(value);
    });
    return made;
  }();
  instance = new T;
  pthread_setspecific(key, instance);
  return *instance;
}

}  // namespace allfold::nccl
