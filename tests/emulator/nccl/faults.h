// Faults that a test can switch on through controls.py. They stand for NCCL's own bugs.
#pragma once

#include <nccl.h>

namespace emulator {

// Each abort calls this before it releases any kernel. It may hang, or return an error.
ncclResult_t inject_abort_faults(ncclComm_t handle);

// A revoke hangs for as long as an abort would.
void inject_revoke_fault();

// Whatever connects calls this first. It may hang, and no abort ends that.
void inject_connect_fault();

}  // namespace emulator
