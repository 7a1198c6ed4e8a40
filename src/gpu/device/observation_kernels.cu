// The entry points of the kernels for statistics, traces, the check for NaN and infinity, and
// `check_equal`.

#include "gpu/device/algorithms/observation.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/device/protocol/wait_log.hpp"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

__global__ void run_ready_mark(const __grid_constant__ protocol::ReadyMark mark) {
  LlBlock block;
  protocol::log_ready(block, mark);
}

__global__ void run_stamp(const __grid_constant__ algorithms::Stamp stamp) {
  LlBlock block;
  LlBlock::await_earlier_kernels();
  algorithms::post_stamp(block, stamp);
}

__global__ void __launch_bounds__(block_threads) run_scan(const algorithms::InputScan scan) {
  CudaBlock::await_earlier_kernels();
  const NonFiniteElement found =
      numeric::find_non_finite(scan.run, std::size_t{blockIdx.x} * block_threads + threadIdx.x,
                               scan.run.count, std::size_t{gridDim.x} * block_threads);
  if (found.bits != 0) atomicMax(reinterpret_cast<unsigned long long*>(scan.found), found.bits);
}

__global__ void run_report_scan(const __grid_constant__ protocol::Endpoint at) {
  LlBlock block;
  LlBlock::await_earlier_kernels();
  algorithms::report_scan(block, at);
}

__global__ void __launch_bounds__(block_threads)
    run_hold_scanned(const __grid_constant__ protocol::Endpoint at) {
  CudaBlock block;
  CudaBlock::await_earlier_kernels();
  algorithms::hold_scanned_call(block, at);
}

__global__ void __launch_bounds__(block_threads)
    run_digest(const numeric::DigestedBuffer buffer, std::uint64_t* digests) {
  constexpr std::size_t word = numeric::DigestedBuffer::word_bytes;
  __shared__ unsigned long long sum;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  const std::size_t start = blockIdx.x * buffer.block_bytes;
  atomicAdd(&sum, numeric::digest_of(buffer, start + threadIdx.x * word, start + buffer.block_bytes,
                                     block_threads * word));
  __syncthreads();
  if (threadIdx.x == 0) digests[blockIdx.x] = sum;
}

const void* ready_mark_kernel() { return reinterpret_cast<const void*>(run_ready_mark); }
const void* stamp_kernel() { return reinterpret_cast<const void*>(run_stamp); }
const void* scan_kernel() { return reinterpret_cast<const void*>(run_scan); }
const void* report_scan_kernel() { return reinterpret_cast<const void*>(run_report_scan); }
const void* hold_scanned_kernel() { return reinterpret_cast<const void*>(run_hold_scanned); }
const void* digest_kernel() { return reinterpret_cast<const void*>(run_digest); }

}  // namespace allfold::gpu
