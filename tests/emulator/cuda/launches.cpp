// Compiled CUDA kernels cannot run here. aten/ replaces those that have a CPU version, so a launch
// that arrives is either torch.cuda._sleep or a gap.
#include <cstring>
#include <thread>
#include <vector>

#include "cuda/devices.h"
#include "cuda/streams.h"

namespace emulator {
namespace {

constexpr double kCyclesPerSecond = 1.5e9;

struct CompiledKernel {
  const void* function;
  const char* name;
};

std::mutex compiled_kernels_mutex;
thread_local cudaStream_t configured_stream;

// Libraries register their kernels as they are loaded, which may be before this one's globals
// exist.
std::vector<CompiledKernel>& compiled_kernels() {
  static auto* kernels = new std::vector<CompiledKernel>;
  return *kernels;
}

const char* name_of_kernel(const void* function) {
  Lock lock(compiled_kernels_mutex);
  for (const CompiledKernel& kernel : compiled_kernels()) {
    if (kernel.function == function) return kernel.name;
  }
  return "(unknown)";
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  const char* name = name_of_kernel(function);
  if (!strstr(name, "spin_kernel")) {
    complain("skipped kernel %.200s", name);
    return cudaSuccess;
  }
  const int64_t cycles = *static_cast<int64_t*>(arguments[0]);
  const std::chrono::duration<double> duration(cycles / kCyclesPerSecond);
  stream_of(stream).enqueue_waiting([duration] { std::this_thread::sleep_for(duration); });
  return cudaSuccess;
}

// The rest is called by the code that nvcc generates.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Lock lock(compiled_kernels_mutex);
  compiled_kernels().push_back({function, name});
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
