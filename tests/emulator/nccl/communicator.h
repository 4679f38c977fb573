// One rank's side of a communicator, and the table of those that are alive.
#pragma once

#include <nccl.h>

#include <map>
#include <memory>

#include "nccl/segment.h"
#include "nccl/settings.h"

namespace emulator {

// Nobody rings when a process dies, so a wait that depends on a death looks this often.
constexpr auto kDeathPoll = std::chrono::milliseconds(50);

// How much of its device's memory a communicator takes.
constexpr long kCommunicatorBytes = 64 << 20;

struct Communicator {
  Communicator(const std::string& path, int rank, int size, int device, bool is_blocking)
      : path(path),
        rank(rank),
        size(size),
        device(device),
        is_blocking(is_blocking),
        segment(path, size) {}

  Seat& seat(int peer) const { return segment.seat(peer); }
  Seat& own_seat() const { return seat(rank); }
  bool shares_host_with(int peer) const { return seat(peer).host == own_seat().host; }

  // Says whether the test holds for every rank, including this one.
  bool all_ranks(const std::function<bool(int)>& test) const;

  // Wakes this rank's own threads, or those of every rank.
  void wake() const { own_seat().doorbell.ring(); }
  void wake_all() const;

  // Sleeps until the condition holds. It is tested after each ring, and after each `poll`.
  void wait_until(const std::function<bool()>& condition,
                  std::optional<std::chrono::milliseconds> poll = std::nullopt) const;

  // Says whether an abort or a revoke has asked the calls that are connecting to give up.
  bool is_cut_off() const { return abort_flag || revoke_is_recent; }

  // What ncclCommGetAsyncError gives.
  ncclResult_t async_error() const;

  // Returns the error with which a new call is refused, or success.
  ncclResult_t check_ready() const;

  const std::string path;
  const int rank;
  const int size;
  const int device;
  const bool is_blocking;
  const Settings settings;
  const Segment segment;
  ncclComm_t handle = nullptr;

  // The outcome of a non-blocking communicator's latest call, and any error of the transport.
  std::atomic<ncclResult_t> call_result{ncclSuccess};
  std::atomic<ncclResult_t> transport_error{ncclSuccess};

  // The steps of its life, which can overlap.
  std::atomic<bool> is_initialised{false};
  std::atomic<bool> abort_flag{false};
  std::atomic<bool> is_revoked{false};
  std::atomic<bool> finalize_was_called{false};
  std::atomic<bool> is_being_freed{false};

  // A revoke clears the abort flag again. NCCL's connecting calls spin on the flag, and cannot miss
  // it. Here they sleep, so this stays set for them, until a split or a shrink connects anew.
  std::atomic<bool> revoke_is_recent{false};

  // What an abort or a destroy waits for.
  std::atomic<int> background_calls{0};
  std::atomic<uint64_t> kernels_launched{0};
  std::atomic<uint64_t> kernels_finished{0};
  std::atomic<int> captured_kernels{0};

  // The kernel that is running holds this mutex, and owns the two fields after it.
  std::mutex kernel_mutex;
  uint64_t collectives_begun = 0;
  bool is_out_of_step[kChannelCount] = {};

  // These counts give each child a name of its own. Only the ranks that stay call a shrink, so
  // shrinks are counted for each set of excluded ranks.
  int splits_called = 0;
  std::map<std::string, int> shrinks_called;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

// Makes a communicator and gives it a handle. Returns null, with a complaint, if that fails.
CommunicatorPtr make_communicator(const std::string& path, int rank, int size, int device,
                                  bool is_blocking);

// Returns null for a null handle, and also, with a complaint, for one that was freed.
CommunicatorPtr find_communicator(ncclComm_t handle, const char* call);

// Makes the handle invalid. Calls that are under way keep the object itself alive.
void forget_communicator(const Communicator& communicator);

// Returns the handle that was given out last.
ncclComm_t newest_handle();

// Stores the text for ncclGetLastError, and returns the error.
ncclResult_t refuse(ncclResult_t error, const char* literal);

}  // namespace emulator
