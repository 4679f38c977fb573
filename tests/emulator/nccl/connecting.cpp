#include "nccl/connecting.h"

#include <algorithm>

#include "cuda/devices.h"
#include "nccl/faults.h"

namespace emulator {
namespace {

enum Algorithm { kRing, kTree, kNvls };

// The real threshold comes from a model of the hardware.
constexpr size_t kLargeAllReduceBytes = 64 << 10;

constexpr uint64_t bit(int index) {
  return uint64_t{1} << index;
}

// Only an all-reduce can use the tree, and a broadcast or a reduce always uses the ring
// (graph/tuning.cc, ncclTopoTuneModel).
Algorithm algorithm_of(const Operation& operation) {
  const bool has_choice = operation.communicator->settings.several_algorithms;
  if (!has_choice || operation.kind != Kind::kAllReduce) return kRing;
  return operation.bytes() < kLargeAllReduceBytes ? kTree : kNvls;
}

// One connection, as a bit in this rank's seat and the matching bit in each peer's.
struct Connection {
  using Field = std::atomic<uint64_t> Seat::*;

  bool is_begun() const { return communicator.own_seat().*own_field & own_bit; }

  void begin() const {
    communicator.own_seat().*own_field |= own_bit;
    communicator.wake_all();
  }

  bool has_come(int rank) const {
    const bool is_needed = !peer || rank == *peer;
    return !is_needed || communicator.seat(rank).*peer_field & peer_bit;
  }

  bool is_complete() const {
    return communicator.all_ranks([this](int rank) { return has_come(rank); });
  }

  bool is_refused() const {
    return !communicator.all_ranks(
        [this](int rank) { return has_come(rank) || !communicator.seat(rank).is_gone(); });
  }

  const Communicator& communicator;
  Field own_field;
  uint64_t own_bit;
  Field peer_field;
  uint64_t peer_bit;

  // A collective has no single peer. In NCCL it waits for its neighbours, which wait for theirs,
  // and here it waits for every rank.
  std::optional<int> peer;
};

// A transfer connects for each peer and direction, except with the rank itself (enqueue.cc,
// p2pTaskAppend), and a collective for each algorithm (enqueue.cc, ncclPrepareTasks).
std::optional<Connection> connection_for(const Operation& operation) {
  const Communicator& communicator = *operation.communicator;
  if (!operation.is_transfer()) {
    if (!connects_at_first_use()) return std::nullopt;
    const uint64_t algorithm = bit(algorithm_of(operation));
    return Connection{communicator, &Seat::algorithms, algorithm, &Seat::algorithms, algorithm, {}};
  }
  const int peer = operation.peer;
  if (peer == communicator.rank) return std::nullopt;
  const bool sends = operation.kind == Kind::kSend;
  return Connection{.communicator = communicator,
                    .own_field = sends ? &Seat::sends_to : &Seat::receives_from,
                    .own_bit = bit(peer),
                    .peer_field = sends ? &Seat::receives_from : &Seat::sends_to,
                    .peer_bit = bit(communicator.rank),
                    .peer = peer};
}

// A non-blocking communicator connects on a thread of NCCL's, which an abort ends and joins
// (group.cc, ncclGroupJobAbort).
bool is_interrupted(const Communicator& communicator) {
  if (!communicator.is_cut_off()) return false;
  return !communicator.is_blocking || communicator.settings.abort_ends_connecting;
}

// A peer that was gone before this rank called has closed its port. NCCL retries for a while, and
// then gives up (os/linux.cc, socketConnectCheck).
ncclResult_t retry_in_vain(const Communicator& communicator) {
  const auto deadline = Clock::now() + refused_connection_time();
  communicator.wait_until([&] { return is_interrupted(communicator) || Clock::now() >= deadline; },
                          kDeathPoll);
  if (is_interrupted(communicator)) return ncclInternalError;
  return refuse(ncclRemoteError, "Connection refused, and the retries are used up");
}

}  // namespace

ncclResult_t await_peers(const Communicator& communicator, const std::function<bool()>& have_come,
                         const Communicator* parent) {
  // An abort that does not end the call has still closed its sockets, so no peer can end it either.
  const auto is_cut_off = [&] {
    return communicator.is_cut_off() || (parent && parent->is_cut_off());
  };
  const auto is_ended = [&] {
    return is_interrupted(communicator) || (parent && is_interrupted(*parent));
  };
  // The parent's abort rings only the parent's doorbell.
  const auto poll = parent ? std::optional(kDeathPoll) : std::nullopt;
  communicator.wait_until([&] { return is_cut_off() ? is_ended() : have_come(); }, poll);
  return is_cut_off() ? ncclInternalError : ncclSuccess;
}

bool needs_connecting(const Operation& operation) {
  const std::optional<Connection> connection = connection_for(operation);
  return connection && !connection->is_begun();
}

ncclResult_t connect(const Operations& operations) {
  std::vector<Connection> connections;
  for (const Operation& operation : operations) {
    if (needs_connecting(operation)) connections.push_back(*connection_for(operation));
  }
  if (connections.empty()) return ncclSuccess;

  trace("communicator %p connects", connections[0].communicator.handle);
  inject_connect_fault();
  const auto refused = std::ranges::find_if(connections, &Connection::is_refused);
  if (refused != connections.end()) return retry_in_vain(refused->communicator);
  for (const Connection& connection : connections) {
    connection.begin();
  }
  for (const Connection& connection : connections) {
    RETURN_IF_ERROR(await_peers(connection.communicator, [&] { return connection.is_complete(); }));
  }
  return ncclSuccess;
}

}  // namespace emulator
