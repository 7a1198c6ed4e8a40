// All kernels are in one unit, so that the reductions are compiled once for each architecture.
#include "gpu/device/fixed_rank_ll.cuh"
#include "gpu/device/generic.cuh"
#include "gpu/device/ll.cuh"
#include "gpu/device/single_launch.cuh"
#include "gpu/device/zero_copy.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

const void* generic_kernel() { return reinterpret_cast<const void*>(run_generic); }
const void* ll_kernel(bool ll128) {
  return reinterpret_cast<const void*>(ll128 ? run_ll<true> : run_ll<false>);
}
const void* fixed_rank_ll_kernel(DataType type, int ranks) {
  const auto of_type = [&]<DataType Type>(TypeTag<Type>) {
    return reinterpret_cast<const void*>(ranks == 2   ? run_fixed_rank_ll<Type, 2>
                                         : ranks == 4 ? run_fixed_rank_ll<Type, 4>
                                                      : run_fixed_rank_ll<Type, 8>);
  };
  return with_common_type(type, of_type);
}
const void* zero_copy_kernel() { return reinterpret_cast<const void*>(run_zero_copy); }
const void* reductions_kernel() { return reinterpret_cast<const void*>(run_reductions); }
const void* moves_kernel() { return reinterpret_cast<const void*>(run_moves); }
const void* nvls_test_kernel() { return reinterpret_cast<const void*>(run_nvls_test); }
const void* upload_kernel() { return reinterpret_cast<const void*>(run_upload); }

}  // namespace allfold::gpu
