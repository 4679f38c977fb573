// The driver and NVML. libcuda.so.1 and libnvidia-ml.so.1 are links to this library.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "common/support.h"
#include "cuda/devices.h"

namespace emulator {
namespace {

constexpr int kNvmlSuccess = 0;
constexpr int kNvmlNotSupported = 3;

// torch looks up many functions that it never calls, so only a call is a gap. Each name gets a stub
// of its own, which can then say what was missing.
constexpr size_t kStubs = 256;
std::mutex stubs_mutex;
const char* stub_names[kStubs];

template <size_t index>
CUresult stub() {
  complain("missing function %s", stub_names[index]);
  return CUDA_ERROR_NOT_SUPPORTED;
}

template <size_t... indices>
void* stub_for(const char* name, std::index_sequence<indices...>) {
  static constexpr CUresult (*stubs[])() = {&stub<indices>...};
  Lock lock(stubs_mutex);
  for (size_t index = 0; index < kStubs; ++index) {
    if (!stub_names[index]) stub_names[index] = strdup(name);
    if (strcmp(stub_names[index], name) == 0) return reinterpret_cast<void*>(stubs[index]);
  }
  return nullptr;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = stub_for(name, std::make_index_sequence<kStubs>());
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

// The driver and the runtime give these errors the same numbers.
CUresult cuInit(unsigned) {
  return static_cast<CUresult>(use_driver());
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

// The devices have none of the optional features that torch asks the driver about.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const uintptr_t number = has_context(current_device()) ? current_device() + 1 : 0;
  *context = reinterpret_cast<CUcontext>(number);
  return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12090
// This driver logs nothing.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  if (handle) *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) {
  return CUDA_SUCCESS;
}
#endif

int nvmlInit() {
  return kNvmlSuccess;
}

int nvmlInit_v2() {
  return kNvmlSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed_devices();
  return kNvmlSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDART_VERSION;
  return kNvmlSuccess;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = nullptr;
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return kNvmlSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return kNvmlNotSupported;
}

}  // extern "C"
