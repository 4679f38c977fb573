// The build gives each function that torch imports, and that the emulator lacks, a stub that calls
// one of these.
#include <cuda_runtime_api.h>
#include <nccl.h>

#include "common/support.h"

extern "C" {

int emulator_missing_cuda_function(const char* name) {
  emulator::complain("missing function %s", name);
  return cudaErrorNotSupported;
}

int emulator_missing_nccl_function(const char* name) {
  emulator::complain("missing function %s", name);
  return ncclInvalidUsage;
}

}  // extern "C"
