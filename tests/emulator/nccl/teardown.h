// The calls that end communicators: finalize, destroy, revoke and abort.
#pragma once

#include "nccl/communicator.h"

namespace emulator {

// Sets the abort flag until the kernels that were launched have ended, and then clears it.
void end_kernels(Communicator& communicator);

}  // namespace emulator
