// An event remembers a position in a stream.
#include <memory>
#include <unordered_map>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/streams.h"

namespace emulator {
namespace {

struct Event {
  int device;
  bool is_timed;

  // The rest describes the latest record.
  Stream* stream = nullptr;
  uint64_t position = 0;
  uint64_t capture = 0;
  std::shared_ptr<Clock::time_point> reached_at;

  bool is_reached() const { return !stream || stream->has_reached(position); }
};

// A handle is a number that is never given out again, so any use of a destroyed event is noticed.
std::mutex events_mutex;
auto& live_events = *new std::unordered_map<cudaEvent_t, Event>;
uintptr_t events_made = 0;

cudaError_t find_event(cudaEvent_t handle, const char* call, Event& event) {
  Lock lock(events_mutex);
  const auto found = live_events.find(handle);
  if (found == live_events.end()) {
    complain("use after free of an event, in %s", call);
    return fail(cudaErrorInvalidResourceHandle);
  }
  event = found->second;
  return cudaSuccess;
}

// The host may not ask about an event that was recorded in a capture.
cudaError_t find_event_for_host(cudaEvent_t handle, const char* call, Event& event) {
  RETURN_IF_ERROR(use_driver());
  RETURN_IF_ERROR(sticky_error());
  RETURN_IF_ERROR(forbid_during_capture(call));
  RETURN_IF_ERROR(find_event(handle, call, event));
  return event.capture ? fail(cudaErrorCapturedEvent) : cudaSuccess;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

int emulator_events() {
  Lock lock(events_mutex);
  return live_events.size();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  RETURN_IF_ERROR(use_device());
  Lock lock(events_mutex);
  *handle = reinterpret_cast<cudaEvent_t>(++events_made);
  live_events[*handle] = {.device = current_device(),
                          .is_timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  RETURN_IF_ERROR(use_driver());
  Lock lock(events_mutex);
  if (live_events.erase(handle)) return cudaSuccess;
  complain("double free of an event");
  return fail(cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  Event event;
  RETURN_IF_ERROR(find_event(handle, __func__, event));
  event.stream = &stream_of(stream);
  if (event.stream->device != event.device) return fail(cudaErrorInvalidResourceHandle);
  event.capture = capture_id(*event.stream);
  event.reached_at = nullptr;
  if (event.is_timed && !event.capture) {
    event.reached_at = std::make_shared<Clock::time_point>();
    event.stream->enqueue([time = event.reached_at] { *time = Clock::now(); });
  }
  event.position = event.stream->end_position();

  Lock lock(events_mutex);
  if (live_events.contains(handle)) live_events[handle] = event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
  return cudaEventRecord(handle, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Event event;
  RETURN_IF_ERROR(find_event_for_host(handle, __func__, event));
  return event.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Event event;
  RETURN_IF_ERROR(find_event_for_host(handle, __func__, event));
  if (event.stream) event.stream->synchronize(event.position);
  return sticky_error();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  Event start;
  Event end;
  RETURN_IF_ERROR(find_event(first, __func__, start));
  RETURN_IF_ERROR(find_event(second, __func__, end));
  if (!start.reached_at || !end.reached_at) return fail(cudaErrorInvalidResourceHandle);
  if (!start.is_reached() || !end.is_reached()) return cudaErrorNotReady;
  const std::chrono::duration<float, std::milli> elapsed = *end.reached_at - *start.reached_at;
  *milliseconds = elapsed.count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  RETURN_IF_ERROR(use_device());
  Event event;
  RETURN_IF_ERROR(find_event(handle, __func__, event));
  Stream& waiter = stream_of(stream);
  if (event.capture) {
    join_capture(waiter, event.capture);
  } else if (!event.is_reached() && event.stream != &waiter) {
    waiter.enqueue_waiting([event] { event.stream->wait_for(event.position); });
  }
  return cudaSuccess;
}

}  // extern "C"
