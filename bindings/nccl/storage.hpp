// State that is still there when an exit handler or a static destructor calls the library.
#pragma once

#include <pthread.h>

#include <climits>

namespace allfold::nccl {

/// A forked child gets a fresh one, since a lock in the old one may be held for ever.
template <class T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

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
