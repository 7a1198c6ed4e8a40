// All kernels are in one unit, so that the reductions are compiled once for each architecture.
#include "gpu/device/express.cuh"
#include "gpu/device/fused.cuh"
#include "gpu/device/lent.cuh"
#include "gpu/device/sprint.cuh"
#include "gpu/device/tasks.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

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

}  // namespace allfold::gpu
