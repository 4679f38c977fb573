// The emulated devices, their contexts, and CUDA's errors.
#pragma once

#include <cuda_runtime_api.h>

// Returns from the calling function if a CUDA or NCCL call gives anything but success.
#define RETURN_IF_ERROR(call)                      \
  do {                                             \
    if (const auto error_ = (call)) return error_; \
  } while (false)

namespace emulator {

constexpr int kMaxDevices = 16;
constexpr size_t kDeviceBytes = size_t{16} << 30;

// Returns how many devices the host has, whether or not this process sees them.
int installed_devices();

// Initialises the driver at the first call. It fails in a child that was forked after that.
cudaError_t use_driver();

// Like use_driver(), and also gives the current device a context and returns any sticky error.
cudaError_t use_device();

// The calling thread's device, as an index into the visible ones.
int current_device();

// Returns the host's number for a visible device.
int physical_device(int device);

bool has_context(int device);

// Stores an error for cudaGetLastError(), and returns it.
cudaError_t fail(cudaError_t error);

// Makes every later call fail, as a device-side assert does.
void poison();

// Returns the error that poison() has left, or success.
cudaError_t sticky_error();

}  // namespace emulator
