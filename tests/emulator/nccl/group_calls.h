// ncclGroupStart and ncclGroupEnd. As in NCCL, any other call is a group of its own, and a group
// belongs to the thread that opened it (group.cc).
#pragma once

#include "nccl/operation.h"

namespace emulator {

// Host work on a communicator, such as making or freeing it.
struct Job {
  CommunicatorPtr communicator;
  std::function<ncclResult_t()> run;

  // An abort or a destroy blocks even on a non-blocking communicator (group.cc, ncclAsyncLaunch).
  bool always_blocks = false;
};

// Each of these adds to the thread's open group, or else runs at once.
ncclResult_t submit(Job job);
ncclResult_t submit(Operation operation);

// Returns the error. It also makes an open group fail as a whole, so that nothing in it is
// launched (include/group.h, ncclGroupErrCheck).
ncclResult_t fail_group(ncclResult_t error);

}  // namespace emulator
