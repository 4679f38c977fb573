#include "cuda/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <optional>
#include <vector>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/streams.h"

namespace emulator {
namespace {

struct Block {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

std::mutex blocks_mutex;
auto& blocks = *new std::map<uintptr_t, Block>;
std::atomic<long> used_bytes[kMaxDevices];

void add_block(void* start, size_t bytes, cudaMemoryType type) {
  Lock lock(blocks_mutex);
  blocks[reinterpret_cast<uintptr_t>(start)] = {bytes, type, current_device()};
}

std::optional<Block> take_block(void* start) {
  Lock lock(blocks_mutex);
  const auto node = blocks.extract(reinterpret_cast<uintptr_t>(start));
  if (!node) return std::nullopt;
  return node.mapped();
}

Block block_around(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  Lock lock(blocks_mutex);
  const auto next = blocks.upper_bound(address);
  if (next != blocks.begin()) {
    const auto& [start, block] = *std::prev(next);
    if (address < start + block.bytes) return block;
  }
  return {0, cudaMemoryTypeUnregistered, 0};
}

bool is_pageable(const void* pointer) {
  return block_around(pointer).type == cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  add_block(start, bytes, type);
  if (type == cudaMemoryTypeDevice) account_memory(current_device(), bytes);
  *pointer = start;
  return cudaSuccess;
}

}  // namespace

void account_memory(int device, long bytes) {
  used_bytes[device] += bytes;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  RETURN_IF_ERROR(use_device());
  RETURN_IF_ERROR(forbid_during_capture(__func__));
  if (used_bytes[current_device()] + bytes > kDeviceBytes) return fail(cudaErrorMemoryAllocation);
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  RETURN_IF_ERROR(use_device());
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault);
}

// Like the real one, this waits for the device.
cudaError_t cudaFree(void* pointer) {
  RETURN_IF_ERROR(use_device());
  if (!pointer) return cudaSuccess;
  RETURN_IF_ERROR(forbid_during_capture(__func__));
  synchronize_device(block_around(pointer).device);
  const std::optional<Block> block = take_block(pointer);
  if (!block) {
    complain("double free of the memory at %p", pointer);
    return fail(cudaErrorInvalidValue);
  }
  if (block->type == cudaMemoryTypeDevice) account_memory(block->device, -block->bytes);
  munmap(pointer, block->bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  RETURN_IF_ERROR(use_device());
  add_block(pointer, bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  RETURN_IF_ERROR(use_driver());
  return take_block(pointer) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  RETURN_IF_ERROR(use_device());
  *total = kDeviceBytes;
  *free = kDeviceBytes - used_bytes[current_device()];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  RETURN_IF_ERROR(use_driver());
  const Block block = block_around(pointer);
  *attributes = {};
  attributes->type = block.type;
  attributes->device = block.device;
  return cudaSuccess;
}

// A copy from pageable memory reads its source before it returns, and a copy into pageable memory
// waits for the stream. See "API synchronization behavior" in the CUDA runtime's reference.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  RETURN_IF_ERROR(use_device());
  Stream& stream = stream_of(handle);
  if (is_pageable(source)) {
    const auto* first = static_cast<const char*>(source);
    stream.enqueue([target, staged = std::vector<char>(first, first + bytes)] {
      memcpy(target, staged.data(), staged.size());
    });
  } else {
    stream.enqueue([=] { memmove(target, source, bytes); });
  }
  if (is_pageable(target)) stream.synchronize();
  return sticky_error();
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(cudaMemcpyAsync(target, source, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  stream_of(stream).enqueue([=] { memset(pointer, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

}  // extern "C"
