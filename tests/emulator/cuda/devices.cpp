#include "cuda/devices.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <utility>
#include <vector>

#include "common/support.h"

namespace emulator {
namespace {

// Objects with destructors are never freed, since torch calls CUDA while the process exits.
auto& visible_devices = *new std::vector<int>;
std::atomic<bool> driver_is_initialised{false};
std::atomic<bool> is_forked_child{false};
std::atomic<bool> contexts[kMaxDevices];
std::atomic<bool> is_poisoned{false};
thread_local int thread_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// As in the real driver, the list ends at the first entry that names no device.
std::vector<int> read_visible_devices() {
  std::vector<int> devices;
  const char* text = getenv("CUDA_VISIBLE_DEVICES");
  if (!text) {
    for (int device = 0; device < installed_devices(); ++device) {
      devices.push_back(device);
    }
    return devices;
  }
  while (devices.size() < kMaxDevices) {
    char* end;
    const long device = strtol(text, &end, 10);
    if (end == text || device < 0 || device >= installed_devices()) break;
    devices.push_back(device);
    text = *end == ',' ? end + 1 : end;
  }
  return devices;
}

// The kernels are in a library beside this one. It links against torch, so it can be loaded only
// into a process that has imported torch.
void install_aten_kernels() {
  static std::once_flag once;
  if (!dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) return;
  std::call_once(once, [] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&installed_devices), &self);
    const auto path = std::filesystem::path(self.dli_fname).replace_filename("libkernels.so");
    void* library = dlopen(path.c_str(), RTLD_LAZY);
    if (!library) return complain("the kernels did not load: %s", dlerror());
    reinterpret_cast<void (*)()>(dlsym(library, "emulator_register_kernels"))();
  });
}

void initialise_driver() {
  static std::once_flag once;
  std::call_once(once, [] {
    trace("the driver is initialised");
    visible_devices = read_visible_devices();
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
    driver_is_initialised = true;
  });
  install_aten_kernels();
}

cudaError_t check_device(int device) {
  RETURN_IF_ERROR(use_driver());
  const bool exists = device >= 0 && device < std::ssize(visible_devices);
  return exists ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

void make_context(int device) {
  if (!contexts[device].exchange(true)) trace("device %d gets a context", device);
}

}  // namespace

int installed_devices() {
  return std::min<long>(variable("EMULATOR_GPUS", 4), kMaxDevices);
}

cudaError_t use_driver() {
  if (!driver_is_initialised) initialise_driver();
  if (is_forked_child) return fail(cudaErrorInitializationError);
  return visible_devices.empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t use_device() {
  RETURN_IF_ERROR(use_driver());
  make_context(thread_device);
  return sticky_error();
}

int current_device() {
  return thread_device;
}

int physical_device(int device) {
  return visible_devices.at(device);
}

bool has_context(int device) {
  return contexts[device];
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

void poison() {
  is_poisoned = true;
}

cudaError_t sticky_error() {
  return is_poisoned ? fail(cudaErrorAssert) : cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

void emulator_install_kernels() {
  install_aten_kernels();
}

bool emulator_is_initialised() {
  return driver_is_initialised;
}

bool emulator_has_context(int device) {
  return has_context(device);
}

void emulator_poison() {
  poison();
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  RETURN_IF_ERROR(use_driver());
  *count = visible_devices.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  RETURN_IF_ERROR(use_driver());
  *device = thread_device;
  return cudaSuccess;
}

// Since CUDA 12, selecting a device makes its context.
cudaError_t cudaSetDevice(int device) {
  RETURN_IF_ERROR(check_device(device));
  thread_device = device;
  make_context(device);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  RETURN_IF_ERROR(check_device(device));
  *properties = {};
  strcpy(properties->name, "Emulated GPU");
  memset(&properties->uuid, 0x50, sizeof properties->uuid);
  properties->uuid.bytes[15] = physical_device(device);
  properties->pciBusID = physical_device(device);
  properties->totalGlobalMem = kDeviceBytes;
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->unifiedAddressing = 1;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, 65535);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  RETURN_IF_ERROR(check_device(device));
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  RETURN_IF_ERROR(check_device(device));
  snprintf(text, length, "0000:%02x:00.0", physical_device(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() {
  return is_poisoned ? cudaErrorAssert : last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorNotSupported:
      return "operation not supported by the emulator";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      static thread_local char text[32];
      snprintf(text, sizeof text, "error %d", error);
      return text;
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}

}  // extern "C"
