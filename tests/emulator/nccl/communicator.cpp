#include "nccl/communicator.h"

#include <map>
#include <system_error>

namespace emulator {
namespace {

// A handle is a number that is never given out again, so any use after a free is noticed.
std::mutex communicators_mutex;
auto& live_communicators = *new std::map<ncclComm_t, CommunicatorPtr>;
std::atomic<uintptr_t> communicators_made{0};
std::atomic<const char*> last_refusal{""};

}  // namespace

bool Communicator::all_ranks(const std::function<bool(int)>& test) const {
  for (int peer = 0; peer < size; ++peer) {
    if (!test(peer)) return false;
  }
  return true;
}

void Communicator::wake_all() const {
  for (int peer = 0; peer < size; ++peer) {
    seat(peer).doorbell.ring();
  }
}

void Communicator::wait_until(const std::function<bool()>& condition,
                              std::optional<std::chrono::milliseconds> poll) const {
  Doorbell& doorbell = own_seat().doorbell;
  for (uint32_t seen = doorbell.rings(); !condition(); seen = doorbell.rings()) {
    doorbell.sleep(seen, poll);
  }
}

// See init.cc, ncclCommGetAsyncError.
ncclResult_t Communicator::async_error() const {
  const ncclResult_t result = call_result;
  return result == ncclSuccess ? transport_error.load() : result;
}

// See init.cc, ncclCommEnsureReady. An asynchronous error refuses all later calls, but an abort
// that is under way refuses none.
ncclResult_t Communicator::check_ready() const {
  if (abort_flag) return ncclSuccess;
  const ncclResult_t error = async_error();
  if (error != ncclInProgress) return error;
  return refuse(ncclInvalidArgument, "The communicator's previous call is still in progress");
}

CommunicatorPtr make_communicator(const std::string& path, int rank, int size, int device,
                                  bool is_blocking) {
  if (size > kMaxRanks) {
    complain("a communicator of %d ranks is more than the emulator can make", size);
    return nullptr;
  }
  CommunicatorPtr made;
  try {
    made = std::make_shared<Communicator>(path, rank, size, device, is_blocking_given(is_blocking));
  } catch (const std::system_error& error) {
    complain("a communicator's file could not be made: %s", error.what());
    return nullptr;
  }
  Lock lock(communicators_mutex);
  made->handle = reinterpret_cast<ncclComm_t>(++communicators_made);
  live_communicators[made->handle] = made;
  trace("communicator %p is rank %d of %d on device %d, and is %s", made->handle, rank, size,
        device, made->is_blocking ? "blocking" : "non-blocking");
  return made;
}

CommunicatorPtr find_communicator(ncclComm_t handle, const char* call) {
  if (!handle) return nullptr;
  Lock lock(communicators_mutex);
  const auto found = live_communicators.find(handle);
  if (found != live_communicators.end()) return found->second;
  complain("use after free of communicator %p, in %s", handle, call);
  return nullptr;
}

void forget_communicator(const Communicator& communicator) {
  Lock lock(communicators_mutex);
  live_communicators.erase(communicator.handle);
}

ncclComm_t newest_handle() {
  return reinterpret_cast<ncclComm_t>(communicators_made.load());
}

ncclResult_t refuse(ncclResult_t error, const char* literal) {
  last_refusal = literal;
  return error;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

int emulator_communicators() {
  Lock lock(communicators_mutex);
  return live_communicators.size();
}

const char* ncclGetLastError(ncclComm_t) {
  return last_refusal;
}

}  // extern "C"
