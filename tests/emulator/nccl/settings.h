// The variables that decide how a communicator behaves.
//
// Comments in this folder cite NCCL 2.30: files and functions under src/, and pages of its manual.
#pragma once

#include "common/support.h"

namespace emulator {

// These are read as each communicator is made. Each bool is a guess, or depends on the hardware,
// and tests/emulator/environment.py has a profile for each way.
struct Settings {
  // Whether an abort or a revoke from another thread ends a blocking communicator's call that is
  // connecting. Every wait on a socket checks the abort flag (misc/socket.cc, ncclSocketAccept).
  // But the abort frees the communicator without waiting for that call (init.cc, ncclCommAbort),
  // and the manual forbids it and says that the call "might hang forever" (Communicators, "Fault
  // Tolerance").
  bool abort_ends_connecting = variable("EMULATOR_ABORT_ENDS_CONNECTING", 1);

  // Whether a rank's abort also ends the same collective on its host's other ranks, with garbage
  // and without an error. An aborted kernel stops waiting but still tells its neighbour that data
  // is ready (device/prims_simple.h, genericOp; device/prims_ll.h, readLL). Who is released depends
  // on the ring, the size and the transport.
  bool abort_spreads = variable("EMULATOR_ABORT_SPREADS", 0);

  // Whether an abort or a revoke waits until the host's other ranks have aborted, finalized or
  // died. It joins the proxy thread (init.cc, commFree), which serves connected peers until they
  // hang up unless cuMem host memory is in use (proxy.cc, ncclProxyService). The manual requires
  // "all active ranks" to call it (API, ncclCommAbort).
  bool abort_waits = variable("EMULATOR_ABORT_WAITS", 0);

  // The same for a destroy, which the manual calls "an intra-node collective call" (API,
  // ncclCommDestroy). In the source only a peer that uses this rank's proxy holds it up, as with
  // PXN (transport/net.cc, sendSetup). The manual also says that a destroy after a finalize is
  // local, but the source joins the proxy thread in the destroy either way, and so does the
  // emulator.
  bool destroy_waits = variable("EMULATOR_DESTROY_WAITS", 1);

  // Whether freeing a communicator waits for the whole device. It frees pinned memory (init.cc,
  // commFree), and CUDA may synchronise for that. It did on an H100, with NCCL 2.28.9.
  bool free_syncs = variable("EMULATOR_FREE_SYNCS", 1);

  // Whether a kernel's wait for a peer that has died or aborted sets an asynchronous error. A
  // closed socket does (misc/socket.cc, socketProgress; proxy.cc, ncclProxyProgress), and NVLink
  // and shared memory notice nothing. The kernel goes on waiting either way.
  bool peer_loss_is_error = variable("EMULATOR_PEER_LOSS_IS_ERROR", 0);

  // Whether collectives use more than one algorithm. Each algorithm connects at its own first use
  // (enqueue.cc, ncclPrepareTasks), and the choice depends on the collective, its size and the
  // hardware (graph/tuning.cc). So a collective that is not the first may still connect.
  bool several_algorithms = variable("EMULATOR_SEVERAL_ALGORITHMS", 0);

  // A real communicator takes seconds to make and to free.
  std::chrono::milliseconds init_time{variable("EMULATOR_INIT_MS", 0)};
  std::chrono::milliseconds free_time{variable("EMULATOR_FREE_MS", 0)};
};

// NCCL reads each of its own variables once in a process, at the first use (include/param.h,
// NCCL_PARAM), so by default a later change has no effect.

// See init.cc, initTransportsRank. With 0, collectives connect as the communicator is made. Sends
// and receives connect at their first use whatever this says (enqueue.cc, p2pTaskAppend).
inline bool connects_at_first_use() {
  static const bool value = variable("NCCL_RUNTIME_CONNECT", 1);
  return value;
}

// The variable overrides the communicator's configuration (init.cc, envConfigOverride).
inline bool is_blocking_given(bool configured) {
  static const long value = variable("NCCL_COMM_BLOCKING", -1);
  return value == 0 || value == 1 ? value : configured;
}

// Returns how long NCCL retries a refused connection, which is 59.5 s by default. Each pause is
// longer than the last (os/linux.cc, socketConnectCheck).
inline std::chrono::milliseconds refused_connection_time() {
  static const long retries = variable("NCCL_SOCKET_RETRY_CNT", 34);
  static const long pause = variable("NCCL_SOCKET_RETRY_SLEEP_MSEC", 100);
  return std::chrono::milliseconds(pause * retries * (retries + 1) / 2);
}

}  // namespace emulator
