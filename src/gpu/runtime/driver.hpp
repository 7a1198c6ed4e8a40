// CUDA's driver, found at run time so that the library loads without one, and error checks.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace allfold::gpu {

struct Driver {
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuDeviceGet) device;
  decltype(&cuDeviceGetAttribute) device_attribute;
  decltype(&cuDeviceGetUuid) device_uuid;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context;
  decltype(&cuEventDestroy) destroy_event;
  decltype(&cuGetErrorString) error_string;
  decltype(&cuIpcCloseMemHandle) close_ipc;
  decltype(&cuIpcGetMemHandle) export_ipc;
  decltype(&cuIpcOpenMemHandle) open_ipc;
  decltype(&cuMemAddressFree) free_addresses;
  decltype(&cuMemAddressReserve) reserve_addresses;
  decltype(&cuMemCreate) create_memory;
  decltype(&cuMemExportToShareableHandle) export_memory;
  decltype(&cuMemImportFromShareableHandle) import_memory;
  decltype(&cuMemMap) map;
  decltype(&cuMemRelease) release_memory;
  decltype(&cuMemSetAccess) set_access;
  decltype(&cuMemUnmap) unmap;
  decltype(&cuMemsetD32Async) fill_words;
  decltype(&cuPointerGetAttributes) pointer_attributes;
  decltype(&cuStreamWaitValue32) wait_for_word;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
};

/// Starts CUDA. Throws CudaError if it cannot.
const Driver& driver();
/// Null unless something in this process has loaded the driver. It starts nothing.
const Driver* driver_if_loaded();
/// Whether there is a driver that does not say that there is no GPU. It may be too old.
bool driver_may_have_gpus();
/// A function that older drivers lack; null if this one does.
void* find_in_driver(const char* symbol);

const char* reason_for(CUresult result);
/// Throw "could not <action>: <reason>": ResourceError for lack of memory, else CudaError.
void check(cudaError_t result, std::string_view action);
void check(CUresult result, std::string_view action);

/// Lets this thread allocate and wait while a graph is being captured, by it or by another. The
/// runtime's function for that would make a context current.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }

 private:
  const Driver& driver_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace allfold::gpu
