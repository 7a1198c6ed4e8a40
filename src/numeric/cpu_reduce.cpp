#include "numeric/cpu_reduce.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace allfold::numeric {
namespace {

#ifdef __x86_64__
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // These also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && has_f16c()) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(InstructionSet::avx512);
    }
    sets.push_back(InstructionSet::avx2);
  }
#elif defined(__aarch64__)
  sets.push_back(InstructionSet::neon);
#endif
  sets.push_back(InstructionSet::portable);
  return sets;
}

const KernelTable& kernels_of([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return avx512::kernels;
  if (set == InstructionSet::avx2) return avx2::kernels;
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return neon::kernels;
#endif
  return portable::kernels;
}

const ConversionTable& conversions_of([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return avx512::conversions;
  if (set == InstructionSet::avx2) return avx2::conversions;
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return neon::conversions;
#endif
  return portable::conversions;
}

}  // namespace

ReduceKernel find_kernel(InstructionSet set, DataType type, Op op) {
  return kernels_of(set)[static_cast<std::size_t>(type)][static_cast<std::size_t>(op)];
}

ConversionKernels find_conversions(InstructionSet set, DataType type) {
  return conversions_of(set)[static_cast<std::size_t>(type)];
}

std::vector<InstructionSet> cpu_instruction_sets() {
  // Asked once, since a virtual machine traps every CPUID.
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

}  // namespace allfold::numeric
