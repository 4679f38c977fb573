// A stream is a queue of tasks, with a thread that runs them for as long as there are any.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>

#include "common/support.h"

// CUDA's headers declare this type, and cudaStream_t points to it.
struct CUstream_st {
 public:
  CUstream_st(int device, int priority) : device(device), priority(priority) {}

  // Adds a task that waits for nothing. An idle stream runs it at once, on the caller's thread.
  void enqueue(emulator::Task task);

  // Adds a task that may wait, and so always runs on the stream's own thread.
  void enqueue_waiting(emulator::Task task);

  // A position counts the tasks that were queued before it.
  uint64_t end_position() const { return queued_; }
  bool has_reached(uint64_t position) const { return finished_ >= position; }
  bool is_idle() const { return has_reached(end_position()); }

  // Waits on behalf of another stream.
  void wait_for(uint64_t position);

  // Waits on behalf of the host.
  void synchronize(uint64_t position);
  void synchronize() { synchronize(end_position()); }

  const int device;
  const int priority;

  // While this is set, tasks go into the graph instead of running.
  std::atomic<cudaGraph_t> capture{nullptr};

 private:
  void append(emulator::Lock& lock, emulator::Task task);
  void work();

  std::mutex mutex_;
  std::condition_variable task_added_;
  std::condition_variable task_finished_;
  std::deque<emulator::Task> tasks_;
  std::atomic<uint64_t> queued_{0};
  std::atomic<uint64_t> finished_{0};
  bool has_thread_ = false;
};

namespace emulator {

using Stream = CUstream_st;

// Returns the stream for a handle, which may stand for the default stream of the device.
Stream& stream_of(cudaStream_t handle, int device);

// The same, for the current device.
Stream& stream_of(cudaStream_t handle);

// Waits for what all of the device's streams hold now.
void synchronize_device(int device);

}  // namespace emulator
