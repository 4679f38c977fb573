// The waits for other ranks that happen on the host, before any kernel is launched.
#pragma once

#include "nccl/operation.h"

namespace emulator {

// Waits for something that peers must do. Only an abort or a revoke of `communicator`, or of the
// parent that it is being split from, can end the wait early. A peer's death or abort cannot,
// because the rank sits in accept() on a socket of its own (bootstrap.cc, socketAccept).
ncclResult_t await_peers(const Communicator& communicator, const std::function<bool()>& have_come,
                         const Communicator* parent = nullptr);

// Says whether this operation is the first to need some connection.
bool needs_connecting(const Operation& operation);

// Makes the connections that the operations lack, and blocks until the peers have made them too.
// See group.cc, groupLaunch, and transport.cc, ncclTransportP2pSetup.
ncclResult_t connect(const Operations& operations);

}  // namespace emulator
