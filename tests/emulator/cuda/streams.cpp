#include "cuda/streams.h"

#include <thread>
#include <vector>

#include "cuda/devices.h"
#include "cuda/graphs.h"

namespace emulator {
namespace {

// A real launch queue holds about this many kernels, and then blocks the host.
constexpr uint64_t kLaunchQueueDepth = 1024;

// A stream's thread ends after this long without work, so that it never looks like a leak.
constexpr auto kThreadLingers = std::chrono::milliseconds(100);

std::mutex streams_mutex;
auto& all_streams = *new std::vector<Stream*>;

Stream* make_stream(int device, int priority) {
  Lock lock(streams_mutex);
  return all_streams.emplace_back(new Stream(device, priority));
}

Stream& default_stream(int device) {
  static std::once_flag once[kMaxDevices];
  static Stream* streams[kMaxDevices];
  std::call_once(once[device], [device] { streams[device] = make_stream(device, 0); });
  return *streams[device];
}

}  // namespace

Stream& stream_of(cudaStream_t handle, int device) {
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? default_stream(device) : *handle;
}

Stream& stream_of(cudaStream_t handle) {
  return stream_of(handle, current_device());
}

void synchronize_device(int device) {
  std::vector<std::pair<Stream*, uint64_t>> ends;
  {
    Lock lock(streams_mutex);
    for (Stream* stream : all_streams) {
      if (stream->device == device) ends.emplace_back(stream, stream->end_position());
    }
  }
  for (auto [stream, end] : ends) {
    stream->synchronize(end);
  }
}

}  // namespace emulator

using namespace emulator;

void CUstream_st::enqueue(Task task) {
  Lock lock(mutex_);
  if (is_idle() && !capture) return task();
  append(lock, std::move(task));
}

void CUstream_st::enqueue_waiting(Task task) {
  Lock lock(mutex_);
  append(lock, std::move(task));
}

void CUstream_st::append(Lock& lock, Task task) {
  if (capture) return add_to_capture(capture, std::move(task));
  task_finished_.wait(lock, [this] { return queued_ - finished_ < kLaunchQueueDepth; });
  tasks_.push_back(std::move(task));
  ++queued_;
  if (!has_thread_) {
    has_thread_ = true;
    start_thread("emulator-stream", [this] { work(); });
  }
  lock.unlock();
  task_added_.notify_one();
}

void CUstream_st::work() {
  Lock lock(mutex_);
  while (task_added_.wait_for(lock, kThreadLingers, [this] { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;  // What the task holds is released before it counts as finished.
    lock.lock();
    ++finished_;
    task_finished_.notify_all();
  }
  has_thread_ = false;
}

void CUstream_st::wait_for(uint64_t position) {
  if (has_reached(position)) return;
  Lock lock(mutex_);
  task_finished_.wait(lock, [&] { return has_reached(position); });
}

void CUstream_st::synchronize(uint64_t position) {
  // The real runtime burns a core while it waits. Here that is optional, to keep tests cheap.
  static const bool spins = variable("EMULATOR_SPINS", 0);
  while (spins && !has_reached(position)) {
    std::this_thread::yield();
  }
  wait_for(position);
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  RETURN_IF_ERROR(use_device());
  *stream = make_stream(current_device(), priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}

// The stream is kept, because its tasks still run and events refer to it.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  RETURN_IF_ERROR(forbid_during_capture(__func__));
  return stream_of(stream).is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  RETURN_IF_ERROR(forbid_during_capture(__func__));
  stream_of(stream).synchronize();
  return sticky_error();
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_ERROR(use_device());
  RETURN_IF_ERROR(forbid_during_capture(__func__));
  synchronize_device(current_device());
  return sticky_error();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  RETURN_IF_ERROR(use_device());
  stream_of(stream).enqueue_waiting([=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback,
                                  void* argument, unsigned) {
  RETURN_IF_ERROR(use_device());
  stream_of(stream).enqueue_waiting([=] { callback(stream, cudaSuccess, argument); });
  return cudaSuccess;
}

}  // extern "C"
