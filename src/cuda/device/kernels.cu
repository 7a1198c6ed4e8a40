// All kernels are in one unit, so that the reductions are compiled once for each architecture.
#include "cuda/device/express.cuh"
#include "cuda/device/fused.cuh"
#include "cuda/device/lent.cuh"
#include "cuda/device/sprint.cuh"
#include "cuda/device/tasks.cuh"
#include "cuda/kernels.hpp"

namespace allfold::cuda {

const void* tasks_kernel() { return reinterpret_cast<const void*>(run_tasks); }
const void* express_kernel(bool wide) {
  return reinterpret_cast<const void*>(wide ? run_express<true> : run_express<false>);
}
const void* sprint_kernel(DataType type, int ranks) {
  const auto of_type = [&]<DataType Type>(TypeTag<Type>) {
    return reinterpret_cast<const void*>(ranks == 2   ? run_sprint<Type, 2>
                                         : ranks == 4 ? run_sprint<Type, 4>
                                                      : run_sprint<Type, 8>);
  };
  return with_common_type(type, of_type);
}
const void* lent_kernel() { return reinterpret_cast<const void*>(run_lent); }
const void* reductions_kernel() { return reinterpret_cast<const void*>(run_reductions); }
const void* moves_kernel() { return reinterpret_cast<const void*>(run_moves); }
const void* switch_kernel() { return reinterpret_cast<const void*>(run_switch_test); }
const void* upload_kernel() { return reinterpret_cast<const void*>(run_upload); }

}  // namespace allfold::cuda
