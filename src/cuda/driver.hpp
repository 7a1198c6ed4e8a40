// CUDA's driver, found at run time so that the library loads without one, and error checks.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace allfold::cuda {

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
};

/// Starts CUDA. Throws CudaError if it cannot.
const Driver& driver();
/// Null unless something in this process has loaded the driver. It starts nothing.
const Driver* driver_if_loaded();
/// A function that older drivers lack; null if this one does.
void* find_in_driver(const char* symbol);

/// Throw "could not <action>: <reason>": ResourceError for lack of memory, else CudaError.
void check(cudaError_t result, std::string_view action);
void check(CUresult result, std::string_view action);

/// Lets this thread allocate and wait while a graph is being captured, by it or by another.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace allfold::cuda
