#include "nccl/kernels.h"

#include <cstring>

#include "nccl/transport.h"

namespace emulator {
namespace {

// An aborted kernel leaves whatever its buffers held (device/primitives.h, checkAbort). Here that
// is always this byte, which makes a float of 3.4e38, so that a test cannot miss it.
void fill_with_garbage(void* output, size_t bytes) {
  memset(output, 0x7f, bytes);
}

Exchange exchange_for(const Operation& collective) {
  return Exchange(*collective.communicator, kCollectives, static_cast<int>(collective.kind));
}

void run_broadcast(const Operation& operation) {
  const Communicator& communicator = *operation.communicator;
  const int root = operation.peer;
  Exchange exchange = exchange_for(operation);
  if (communicator.rank != root) {
    exchange.receive(root, operation.output, operation.bytes());
    if (!exchange.run()) fill_with_garbage(operation.output, operation.bytes());
    return;
  }
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (peer != root) exchange.send(peer, operation.input, operation.bytes());
  }
  exchange.run();
  memmove(operation.output, operation.input, operation.bytes());
}

void run_all_gather(const Operation& operation) {
  const Communicator& communicator = *operation.communicator;
  const size_t bytes = operation.bytes();
  char* output = static_cast<char*>(operation.output);
  Exchange exchange = exchange_for(operation);
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (peer == communicator.rank) continue;
    exchange.send(peer, operation.input, bytes);
    exchange.receive(peer, output + peer * bytes, bytes);
  }
  if (exchange.run()) {
    memmove(output + communicator.rank * bytes, operation.input, bytes);
  } else {
    fill_with_garbage(output, communicator.size * bytes);
  }
}

// This serves an all-reduce, a reduce and a reduce-scatter.
void run_reduction(const Operation& operation) {
  const Communicator& communicator = *operation.communicator;
  const size_t bytes = operation.bytes();
  const bool scatters = operation.kind == Kind::kReduceScatter;
  const auto gets_result = [&](int rank) {
    return operation.kind != Kind::kReduce || rank == operation.peer;
  };

  const size_t input_count = scatters ? operation.count * communicator.size : operation.count;
  const std::vector<char> product =
      premultiplied(operation.reduction, operation.type, operation.input, input_count);
  const char* input = product.empty() ? static_cast<const char*>(operation.input) : product.data();

  const auto received = std::make_unique_for_overwrite<char[]>(communicator.size * bytes);
  std::vector<const void*> parts;
  Exchange exchange = exchange_for(operation);
  for (int peer = 0; peer < communicator.size; ++peer) {
    const char* share = scatters ? input + peer * bytes : input;
    if (peer == communicator.rank) {
      parts.push_back(share);
      continue;
    }
    char* part = received.get() + peer * bytes;
    parts.push_back(part);
    if (gets_result(peer)) exchange.send(peer, share, bytes);
    if (gets_result(communicator.rank)) exchange.receive(peer, part, bytes);
  }

  const bool is_complete = exchange.run();
  if (!gets_result(communicator.rank)) return;
  if (is_complete) {
    reduce(operation.reduction.op, operation.type, parts, operation.output, operation.count);
  } else {
    fill_with_garbage(operation.output, bytes);
  }
}

// The sends and receives of one group call proceed together (manual, Point-to-point communication).
void run_transfers(const Operations& transfers) {
  Exchange exchange(*transfers[0].communicator, kTransfers, /*tag=*/0);
  for (const Operation& transfer : transfers) {
    if (transfer.kind == Kind::kSend) {
      exchange.send(transfer.peer, transfer.input, transfer.bytes());
    } else {
      exchange.receive(transfer.peer, transfer.output, transfer.bytes());
    }
  }
  if (exchange.run()) return;
  for (const Operation& transfer : transfers) {
    if (transfer.kind == Kind::kReceive) fill_with_garbage(transfer.output, transfer.bytes());
  }
}

void run_kernel(const Operations& operations) {
  Communicator& communicator = *operations[0].communicator;
  if (communicator.own_seat().has_freed) {
    complain("use after free of communicator %p, by a kernel", communicator.handle);
  }
  Lock lock(communicator.kernel_mutex);
  Operations transfers;
  for (const Operation& operation : operations) {
    if (operation.is_transfer()) {
      transfers.push_back(operation);
    } else if (operation.kind == Kind::kBroadcast) {
      run_broadcast(operation);
    } else if (operation.kind == Kind::kAllGather) {
      run_all_gather(operation);
    } else {
      run_reduction(operation);
    }
  }
  if (!transfers.empty()) run_transfers(transfers);
}

// A graph holds one of these for each kernel that it has captured, for as long as the graph or an
// executable copy lives (enqueue.cc, ncclLaunchPrepare and reclaimPlan).
class GraphReference {
 public:
  explicit GraphReference(CommunicatorPtr communicator) : communicator_(std::move(communicator)) {
    ++communicator_->captured_kernels;
  }
  GraphReference(const GraphReference&) = delete;
  ~GraphReference() {
    --communicator_->captured_kernels;
    communicator_->wake();
  }

 private:
  const CommunicatorPtr communicator_;
};

}  // namespace

void launch(const Operations& operations) {
  const CommunicatorPtr& communicator = operations[0].communicator;
  Stream& stream = *operations[0].stream;
  for (const Operation& operation : operations) {
    if (operation.stream != &stream) complain("a group call on several streams is not emulated");
  }

  if (stream.capture) {
    auto reference = std::make_shared<GraphReference>(communicator);
    stream.enqueue_waiting([operations, reference] { run_kernel(operations); });
    return;
  }
  // A communicator's kernels run in the order of their launches, whatever their streams
  // (enqueue.cc, ncclLaunchPrepare and ncclLaunchFinish).
  const uint64_t earlier = communicator->kernels_launched++;
  stream.enqueue_waiting([operations, communicator, earlier] {
    communicator->wait_until([&] { return communicator->kernels_finished == earlier; });
    run_kernel(operations);
    ++communicator->kernels_finished;
    communicator->wake();
  });
}

void launch_for_one_rank(const Operation& operation) {
  Operation copy = operation;
  copy.communicator = nullptr;
  operation.stream->enqueue([copy] {
    const std::vector<char> product =
        premultiplied(copy.reduction, copy.type, copy.input, copy.count);
    memmove(copy.output, product.empty() ? copy.input : product.data(), copy.bytes());
  });
}

}  // namespace emulator
