// The default floating-point mode: round to nearest even, keep subnormals, trap on nothing.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace allfold::numeric {

// The memory clobbers keep loads and stores, and so the arithmetic between them, on their own side.
// Always inlined, since kernels built for a wider instruction set must not supply a shared copy.
#if defined(__x86_64__)

using FloatMode = std::uint32_t;
inline constexpr FloatMode default_float_mode = 0x1F80;

[[gnu::always_inline]] inline FloatMode float_mode() {
  FloatMode mxcsr = 0;
  asm volatile("stmxcsr %0" : "=m"(mxcsr) : : "memory");
  return mxcsr;
}
[[gnu::always_inline]] inline void set_float_mode(FloatMode mxcsr) {
  asm volatile("ldmxcsr %0" : : "m"(mxcsr) : "memory");
}
[[gnu::always_inline]] inline bool is_default(FloatMode mxcsr) {
  constexpr FloatMode status_flags = 0x3F;
  return (mxcsr & ~status_flags) == default_float_mode;
}

#elif defined(__aarch64__)

using FloatMode = std::uint64_t;
inline constexpr FloatMode default_float_mode = 0;

inline FloatMode float_mode() {
  FloatMode fpcr = 0;
  asm volatile("mrs %0, fpcr" : "=r"(fpcr) : : "memory");
  return fpcr;
}
inline void set_float_mode(FloatMode fpcr) {
  asm volatile("msr fpcr, %0" : : "r"(fpcr) : "memory");
}
inline bool is_default(FloatMode fpcr) { return fpcr == default_float_mode; }

#else

struct FloatMode {
  std::fenv_t environment{};
  bool saved = false;
};
inline constexpr FloatMode default_float_mode{};

inline FloatMode float_mode() {
  FloatMode mode{.saved = true};
  std::fegetenv(&mode.environment);
  return mode;
}
inline void set_float_mode(const FloatMode& mode) {
  std::fesetenv(mode.saved ? &mode.environment : FE_DFL_ENV);
}
inline bool is_default(const FloatMode& mode) { return !mode.saved; }

#endif

/// Holds the default mode while it lives. Writing the mode is slow, so it does so only if it must.
class DefaultFloatMode {
 public:
  [[gnu::always_inline]] DefaultFloatMode() : callers_(float_mode()) {
    if (!is_default(callers_)) [[unlikely]] {
      set_float_mode(default_float_mode);
    }
  }
  [[gnu::always_inline]] ~DefaultFloatMode() {
    if (!is_default(callers_)) [[unlikely]] {
      set_float_mode(callers_);
    }
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  FloatMode callers_;
};

}  // namespace allfold::numeric
