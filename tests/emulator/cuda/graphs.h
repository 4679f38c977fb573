// A graph holds the tasks that its streams were given, and replays them in the order of capture.
#pragma once

#include "cuda/streams.h"

namespace emulator {

void add_to_capture(cudaGraph_t graph, Task task);

// Returns a number for the stream's capture that no other capture has, or 0 if there is none.
uint64_t capture_id(const Stream& stream);

// Makes the stream a part of that capture, if the capture is still under way.
void join_capture(Stream& stream, uint64_t id);

// Fails, and spoils the capture, if a capture under way forbids this thread a call that may sync.
cudaError_t forbid_during_capture(const char* call);

}  // namespace emulator
