// What NCCL does on the device.
#pragma once

#include "nccl/operation.h"

namespace emulator {

// Queues one kernel for operations that share a communicator and are connected.
void launch(const Operations& operations);

// A collective of a single rank is a plain copy on the stream. It connects nothing, an abort does
// not affect it, and neither it nor a graph of it holds the communicator up (enqueue.cc,
// taskAppend; device/onerank.cu, ncclLaunchOneRank).
void launch_for_one_rank(const Operation& operation);

}  // namespace emulator
