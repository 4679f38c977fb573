// The calls that post collectives, sends and receives. They only enqueue, unless they must connect.
#include "cuda/devices.h"
#include "nccl/group_calls.h"
#include "nccl/kernels.h"

namespace emulator {
namespace {

// See enqueue.cc, ncclEnqueueCheck and taskAppend.
ncclResult_t post(const char* call, Operation operation, ncclComm_t handle, cudaStream_t stream,
                  ncclRedOp_t op = ncclSum) {
  trace("%s of %zu bytes on communicator %p", call, operation.bytes(), handle);
  const CommunicatorPtr communicator = find_communicator(handle, call);
  if (!communicator) return fail_group(ncclInvalidArgument);
  if (communicator->is_revoked) {
    return fail_group(refuse(ncclInvalidUsage, "The communicator was revoked"));
  }
  if (const ncclResult_t error = communicator->check_ready()) return fail_group(error);
  const std::optional<Reduction> reduction = find_reduction(op);
  if (!reduction || operation.peer < 0 || operation.peer >= communicator->size) {
    return fail_group(refuse(ncclInvalidArgument, "The root, peer or reduction is invalid"));
  }

  operation.reduction = *reduction;
  operation.communicator = communicator;
  operation.stream = &stream_of(stream, communicator->device);
  if (!operation.is_transfer() && operation.count == 0) return ncclSuccess;
  if (!operation.is_transfer() && communicator->size == 1) {
    if (sticky_error()) return fail_group(ncclUnhandledCudaError);
    launch_for_one_rank(operation);
    return ncclSuccess;
  }
  const ncclResult_t result = submit(std::move(operation));
  return result == ncclInProgress ? communicator->async_error() : result;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return post(__func__, {Kind::kAllReduce, input, output, count, type}, handle, stream, op);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return post(__func__, {Kind::kReduceScatter, input, output, count, type}, handle, stream, op);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return post(__func__, {Kind::kAllGather, input, output, count, type}, handle, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  Operation operation{Kind::kReduce, input, output, count, type};
  operation.peer = root;
  return post(__func__, operation, handle, stream, op);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  Operation operation{Kind::kBroadcast, input, output, count, type};
  operation.peer = root;
  return post(__func__, operation, handle, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, handle, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  const Operation operation{
      .kind = Kind::kSend, .input = input, .count = count, .type = type, .peer = peer};
  return post(__func__, operation, handle, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  const Operation operation{
      .kind = Kind::kReceive, .output = output, .count = count, .type = type, .peer = peer};
  return post(__func__, operation, handle, stream);
}

// NCCL too makes this and the next of sends and receives, so they connect as transfers do
// (enqueue.cc, taskAppend). An error of any part comes out of ncclGroupEnd.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t handle, cudaStream_t stream) {
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return fail_group(ncclInvalidArgument);
  if (count == 0) return ncclSuccess;
  ncclGroupStart();
  for (int peer = 0; peer < communicator->size; ++peer) {
    const size_t offset = peer * count * width_of(type);
    ncclSend(static_cast<const char*>(input) + offset, count, type, peer, handle, stream);
    ncclRecv(static_cast<char*>(output) + offset, count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t handle, cudaStream_t stream) {
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return fail_group(ncclInvalidArgument);
  if (count == 0) return ncclSuccess;
  ncclGroupStart();
  ncclSend(input, count, type, root, handle, stream);
  if (communicator->rank == root) {
    for (int peer = 0; peer < communicator->size; ++peer) {
      const size_t offset = peer * count * width_of(type);
      ncclRecv(static_cast<char*>(output) + offset, count, type, peer, handle, stream);
    }
  }
  return ncclGroupEnd();
}

}  // extern "C"
