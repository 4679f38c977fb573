#include "nccl/teardown.h"

#include <thread>

#include "cuda/devices.h"
#include "cuda/memory.h"
#include "cuda/streams.h"
#include "nccl/faults.h"
#include "nccl/group_calls.h"

namespace emulator {
namespace {

void raise_abort_flag(Communicator& communicator) {
  communicator.abort_flag = true;
  communicator.wake();
}

// A kernel may be queued behind other work, even another communicator's, which no abort of this
// communicator ends.
void await_kernels(const Communicator& communicator) {
  communicator.wait_until(
      [&] { return communicator.kernels_finished == communicator.kernels_launched; });
}

// Closes the rank's connections to its peers' proxies (proxy.cc, ncclProxyStop).
void hang_up(const Communicator& communicator) {
  communicator.own_seat().has_hung_up = true;
  communicator.wake_all();
}

// Waits for the kernels, and then for the end of every graph that has captured one. An abort does
// this too, after it has released the kernels (init.cc, commDestroySync).
ncclResult_t finalize(const Communicator& communicator) {
  await_kernels(communicator);
  if (communicator.captured_kernels > 0) {
    trace("communicator %p waits for its graphs", communicator.handle);
  }
  communicator.wait_until([&] { return communicator.captured_kernels == 0; });
  if (communicator.own_seat().has_freed) {
    complain("use after free of communicator %p, in ncclCommFinalize", communicator.handle);
  }
  hang_up(communicator);
  return ncclSuccess;
}

void await_ranks_of_this_host(const Communicator& communicator) {
  const auto has_let_go = [&](int peer) {
    const Seat& seat = communicator.seat(peer);
    return peer == communicator.rank || !communicator.shares_host_with(peer) || seat.has_hung_up ||
           seat.is_gone();
  };
  communicator.wait_until([&] { return communicator.all_ranks(has_let_go); }, kDeathPoll);
}

// See init.cc, commReclaim and commFree.
ncclResult_t reclaim(Communicator& communicator, bool waits_for_host) {
  if (!communicator.finalize_was_called) finalize(communicator);
  if (communicator.is_initialised) {
    if (waits_for_host) await_ranks_of_this_host(communicator);
    account_memory(communicator.device, -kCommunicatorBytes);
  }
  if (communicator.settings.free_syncs) synchronize_device(communicator.device);
  std::this_thread::sleep_for(communicator.settings.free_time);
  communicator.own_seat().has_freed = true;
  communicator.wake_all();
  forget_communicator(communicator);
  trace("communicator %p is freed", communicator.handle);
  return ncclSuccess;
}

// A revoke joins the proxy thread, as an abort does (init.cc, commRevokeAsync).
ncclResult_t revoke(Communicator& communicator) {
  await_kernels(communicator);
  hang_up(communicator);
  if (communicator.settings.abort_waits && communicator.is_initialised) {
    await_ranks_of_this_host(communicator);
  }
  end_kernels(communicator);
  return ncclSuccess;
}

// NCCL has no lock here, so two threads that free one communicator corrupt memory.
bool claim_freeing(Communicator& communicator, const char* call) {
  if (!communicator.is_being_freed.exchange(true)) return true;
  complain("double free of communicator %p, in %s", communicator.handle, call);
  return false;
}

ncclResult_t submit_reclaim(const CommunicatorPtr& communicator, bool waits_for_host) {
  return submit(Job{.communicator = communicator,
                    .run = [=] { return reclaim(*communicator, waits_for_host); },
                    .always_blocks = true});
}

}  // namespace

void end_kernels(Communicator& communicator) {
  raise_abort_flag(communicator);
  await_kernels(communicator);
  communicator.abort_flag = communicator.is_being_freed.load();
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// See init.cc, ncclCommFinalize.
ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  trace("ncclCommFinalize of communicator %p", handle);
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return fail_group(ncclInvalidArgument);
  if (const ncclResult_t error = communicator->check_ready()) return fail_group(error);
  if (communicator->finalize_was_called.exchange(true)) return fail_group(ncclInvalidArgument);
  return submit(Job{communicator, [=] { return finalize(*communicator); }});
}

// A communicator that has an error is not freed, and needs an abort (init.cc, ncclCommDestroy).
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  trace("ncclCommDestroy of communicator %p", handle);
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return ncclInvalidArgument;
  RETURN_IF_ERROR(communicator->check_ready());
  if (!claim_freeing(*communicator, __func__)) return ncclInvalidArgument;
  return submit_reclaim(communicator, communicator->settings.destroy_waits);
}

// The flag is raised at once, even inside a group call, where the rest waits for the group's end.
// The abort joins a non-blocking communicator's call, but not another thread's blocking call
// (init.cc, ncclCommAbort).
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  trace("ncclCommAbort of communicator %p", handle);
  RETURN_IF_ERROR(inject_abort_faults(handle));
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator) return ncclInvalidArgument;
  const bool is_first = claim_freeing(*communicator, __func__);
  raise_abort_flag(*communicator);
  if (!is_first) return ncclInvalidArgument;
  communicator->wait_until([&] { return communicator->background_calls == 0; });
  return submit_reclaim(communicator, communicator->settings.abort_waits);
}

// A revoke ends the kernels as an abort does, but frees nothing and does not wait for graphs. It
// counts as the finalize, so a later abort does not wait for them either (init.cc, ncclCommRevoke
// and commReclaim).
ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  if (!handle) return ncclSuccess;
  trace("ncclCommRevoke of communicator %p", handle);
  inject_revoke_fault();
  const CommunicatorPtr communicator = find_communicator(handle, __func__);
  if (!communicator || communicator->is_being_freed) return ncclInvalidArgument;
  if (communicator->finalize_was_called.exchange(true)) return ncclInvalidArgument;
  communicator->is_revoked = true;
  communicator->revoke_is_recent = true;
  raise_abort_flag(*communicator);
  communicator->wait_until([&] { return communicator->background_calls == 0; });
  return submit(Job{communicator, [=] { return revoke(*communicator); }});
}

}  // extern "C"
