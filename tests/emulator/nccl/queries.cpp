// The calls that involve no other rank: questions about a communicator, and buffers.
#include "nccl/communicator.h"

using namespace emulator;

extern "C" {

// The emulator passes for the release whose header torch's wheel came with.
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInternalError:
      return "internal error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote process exited or there was a network error";
    case ncclInProgress:
      return "NCCL operation in progress";
    default:
      return "unknown result code";
  }
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return ncclInvalidArgument;
  *error = communicator->async_error();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* size) {
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return ncclInvalidArgument;
  *size = communicator->size;
  return communicator->check_ready();
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return ncclInvalidArgument;
  *rank = communicator->rank;
  return communicator->check_ready();
}

// Registering a buffer only makes NCCL faster.
ncclResult_t ncclCommRegister(const ncclComm_t handle, void* buffer, size_t, void** registration) {
  *registration = buffer;
  return find_communicator(handle, __func__) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommDeregister(const ncclComm_t handle, void*) {
  return find_communicator(handle, __func__) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  return cudaMalloc(pointer, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* pointer) {
  return cudaFree(pointer) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // extern "C"
