// One collective, send or receive, as the caller has posted it.
#pragma once

#include "cuda/streams.h"
#include "nccl/communicator.h"
#include "nccl/reductions.h"

namespace emulator {

enum class Kind { kAllReduce, kReduce, kBroadcast, kAllGather, kReduceScatter, kSend, kReceive };

struct Operation {
  bool is_transfer() const { return kind == Kind::kSend || kind == Kind::kReceive; }

  // The size of what one rank sends to one other rank.
  size_t bytes() const { return count * width_of(type); }

  Kind kind;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;
  ncclDataType_t type;
  Reduction reduction = {};
  int peer = 0;  // For a broadcast or a reduce, this is the root.
  CommunicatorPtr communicator = nullptr;
  Stream* stream = nullptr;
};

using Operations = std::vector<Operation>;

}  // namespace emulator
