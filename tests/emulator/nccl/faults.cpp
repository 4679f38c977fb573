#include "nccl/faults.h"

#include <condition_variable>
#include <set>

#include "nccl/communicator.h"

namespace emulator {
namespace {

struct Faults {
  std::mutex mutex;
  std::condition_variable changed;
  bool aborts_hang = false;
  bool connecting_hangs = false;
  int aborts_begun = 0;
  int aborts_awaited = 0;
  std::set<ncclComm_t> failing_aborts;
};

Faults& faults = *new Faults;

void change_faults(const Task& change) {
  Lock lock(faults.mutex);
  change();
  faults.changed.notify_all();
}

}  // namespace

ncclResult_t inject_abort_faults(ncclComm_t handle) {
  change_faults([] { ++faults.aborts_begun; });
  Lock lock(faults.mutex);
  if (faults.failing_aborts.erase(handle)) {
    return refuse(ncclSystemError, "The test made this abort fail");
  }
  faults.changed.wait(
      lock, [] { return !faults.aborts_hang && faults.aborts_begun >= faults.aborts_awaited; });
  return ncclSuccess;
}

void inject_revoke_fault() {
  Lock lock(faults.mutex);
  faults.changed.wait(lock, [] { return !faults.aborts_hang; });
}

void inject_connect_fault() {
  Lock lock(faults.mutex);
  faults.changed.wait(lock, [] { return !faults.connecting_hangs; });
}

}  // namespace emulator

using namespace emulator;

extern "C" {

int emulator_aborts() {
  Lock lock(faults.mutex);
  return faults.aborts_begun;
}

void emulator_make_aborts_hang(bool hang) {
  change_faults([=] { faults.aborts_hang = hang; });
}

void emulator_make_connecting_hang(bool hang) {
  change_faults([=] { faults.connecting_hangs = hang; });
}

void emulator_make_aborts_wait_for_each_other(int count) {
  change_faults([=] { faults.aborts_awaited = faults.aborts_begun + count; });
}

void emulator_make_abort_fail() {
  change_faults([] { faults.failing_aborts.insert(newest_handle()); });
}

}  // extern "C"
