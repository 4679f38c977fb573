#include "cuda/graphs.h"

#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "cuda/devices.h"

namespace emulator {

// What a graph shares with its executable copies, and with their replays that are still queued.
struct Recording {
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
};

}  // namespace emulator

struct CUgraph_st {
  std::shared_ptr<emulator::Recording> recording = std::make_shared<emulator::Recording>();
  uint64_t id;
  cudaStreamCaptureMode mode;
  std::thread::id capturing_thread = std::this_thread::get_id();
  std::vector<emulator::Stream*> streams;
  bool is_spoilt = false;
};

struct CUgraphExec_st {
  std::shared_ptr<emulator::Recording> recording;
};

struct CUuserObject_st {
  std::shared_ptr<void> reference;
};

namespace emulator {
namespace {

std::mutex captures_mutex;
auto& open_captures = *new std::set<cudaGraph_t>;
uint64_t captures_begun = 0;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

// The rule is in the CUDA runtime's reference, under cudaThreadExchangeStreamCaptureMode.
bool forbids_this_thread(const CUgraph_st& capture) {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.capturing_thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return capture.mode == cudaStreamCaptureModeGlobal &&
         thread_capture_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t describe_capture(cudaStream_t stream, cudaStreamCaptureStatus* status,
                             unsigned long long* id, cudaGraph_t* graph, size_t* dependencies) {
  RETURN_IF_ERROR(use_device());
  Stream& asked = stream_of(stream);
  Lock lock(captures_mutex);
  cudaGraph_t capture = asked.capture;
  if (!capture) {
    *status = cudaStreamCaptureStatusNone;
  } else if (capture->is_spoilt) {
    *status = cudaStreamCaptureStatusInvalidated;
  } else {
    *status = cudaStreamCaptureStatusActive;
  }
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

}  // namespace

void add_to_capture(cudaGraph_t graph, Task task) {
  Lock lock(captures_mutex);
  graph->recording->tasks.push_back(std::move(task));
}

uint64_t capture_id(const Stream& stream) {
  Lock lock(captures_mutex);
  cudaGraph_t capture = stream.capture;
  return capture ? capture->id : 0;
}

void join_capture(Stream& stream, uint64_t id) {
  Lock lock(captures_mutex);
  for (cudaGraph_t capture : open_captures) {
    if (capture->id == id && !stream.capture) {
      stream.capture = capture;
      capture->streams.push_back(&stream);
    }
  }
}

cudaError_t forbid_during_capture(const char* call) {
  Lock lock(captures_mutex);
  for (cudaGraph_t capture : open_captures) {
    if (forbids_this_thread(*capture)) {
      capture->is_spoilt = true;
      complain("%s spoilt a capture", call);
      return fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  return describe_capture(stream, status, id, graph, dependencies);
}
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, size_t* dependencies) {
  return describe_capture(stream, status, id, graph, dependencies);
}
#endif

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status, nullptr, nullptr, nullptr);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  RETURN_IF_ERROR(use_device());
  Stream& origin = stream_of(stream);
  Lock lock(captures_mutex);
  if (origin.capture) return fail(cudaErrorIllegalState);
  auto* capture = new CUgraph_st{.id = ++captures_begun, .mode = mode, .streams = {&origin}};
  open_captures.insert(capture);
  origin.capture = capture;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Stream& origin = stream_of(stream);
  Lock lock(captures_mutex);
  std::unique_ptr<CUgraph_st> capture(origin.capture);
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState);
  for (Stream* each : capture->streams) {
    each->capture = nullptr;
  }
  open_captures.erase(capture.get());
  lock.unlock();
  if (capture->is_spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  *graph = capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->recording->tasks.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{graph->recording};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  RETURN_IF_ERROR(use_device());
  stream_of(stream).enqueue_waiting([recording = executable->recording] {
    for (const Task& task : recording->tasks) {
      task();
    }
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// torch gives each user object one reference of its own, so the counts are not needed.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy,
                                 unsigned, unsigned) {
  *object = new CUuserObject_st{std::shared_ptr<void>(pointer, destroy)};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned flags) {
  graph->recording->user_objects.push_back(object->reference);
  if (flags & cudaGraphUserObjectMove) delete object;
  return cudaSuccess;
}

}  // extern "C"
