// Fences for data that is read first and found to be valid afterwards. An acquire load would not
// keep earlier reads before it, nor a release store later writes behind it.
#pragma once

#include <atomic>

namespace allfold {

// x86 keeps both orders by itself. A thread fence would only make ThreadSanitizer's build warn.
#ifdef __x86_64__
inline void acquire_fence() { std::atomic_signal_fence(std::memory_order_acquire); }
inline void release_fence() { std::atomic_signal_fence(std::memory_order_release); }
#else
inline void acquire_fence() { std::atomic_thread_fence(std::memory_order_acquire); }
inline void release_fence() { std::atomic_thread_fence(std::memory_order_release); }
#endif

}  // namespace allfold
