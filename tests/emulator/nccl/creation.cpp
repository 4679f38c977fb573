// The calls that make communicators.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <thread>

#include "cuda/devices.h"
#include "cuda/memory.h"
#include "nccl/connecting.h"
#include "nccl/faults.h"
#include "nccl/group_calls.h"
#include "nccl/teardown.h"

namespace emulator {
namespace {

std::filesystem::path own_folder() {
  return text_variable("EMULATOR_FOLDER", "/dev/shm");
}

bool is_configured_blocking(const ncclConfig_t* config, bool otherwise) {
  if (!config) return otherwise;
  return config->blocking != 0;
}

// Ranks with different values of NCCL_HOSTID count as different hosts (misc/utils.cc, getHostHash).
uint64_t this_host() {
  return std::hash<std::string>()(text_variable("NCCL_HOSTID"));
}

bool has_two_ranks_on_one_gpu(const Communicator& communicator) {
  for (int first = 0; first < communicator.size; ++first) {
    for (int second = 0; second < first; ++second) {
      const Seat& one = communicator.seat(first);
      const Seat& other = communicator.seat(second);
      if (one.host == other.host && one.gpu == other.gpu) return true;
    }
  }
  return false;
}

// Waits for all ranks, and refuses two on one GPU (init.cc, initTransportsRank).
ncclResult_t initialise(Communicator& communicator, uint64_t host,
                        const Communicator* parent = nullptr) {
  inject_connect_fault();
  Seat& seat = communicator.own_seat();
  seat.host = host;
  seat.gpu = physical_device(communicator.device);
  seat.pid = getpid();
  communicator.wake_all();

  const auto is_seated = [&](int rank) { return communicator.seat(rank).is_taken(); };
  RETURN_IF_ERROR(
      await_peers(communicator, [&] { return communicator.all_ranks(is_seated); }, parent));
  if (has_two_ranks_on_one_gpu(communicator)) {
    return refuse(ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition");
  }
  std::this_thread::sleep_for(communicator.settings.init_time);
  connects_at_first_use();  // This is where NCCL reads the variable.
  account_memory(communicator.device, kCommunicatorBytes);
  communicator.is_initialised = true;
  trace("communicator %p is initialised", communicator.handle);
  return ncclSuccess;
}

// The caller gets the child's handle only once it is complete, and until then an abort of the
// parent ends the wait (init.cc, ncclCommInitChildComm).
ncclResult_t make_child(const Communicator& parent, const std::string& suffix, int rank, int size,
                        bool is_blocking, ncclComm_t* handle) {
  const size_t number = std::hash<std::string>()(parent.path + suffix);
  const auto path =
      std::filesystem::path(parent.path).replace_filename("communicator-" + std::to_string(number));
  const CommunicatorPtr child = make_communicator(path, rank, size, parent.device, is_blocking);
  if (!child) return ncclSystemError;
  const ncclResult_t result = initialise(*child, parent.own_seat().host, &parent);
  if (result == ncclSuccess) {
    *handle = child->handle;
  } else {
    forget_communicator(*child);
  }
  return result;
}

// Every rank of the parent takes part, even one that joins no child (init.cc, commGetSplitInfo).
ncclResult_t split(const Communicator& parent, SplitChoice own, const std::string& suffix,
                   bool is_blocking, ncclComm_t* handle) {
  const int number = parent.own_seat().splits + 1;
  parent.own_seat().split_choices[number % 2] = own;
  parent.own_seat().splits = number;
  parent.wake_all();
  const auto has_chosen = [&](int rank) { return parent.seat(rank).splits >= number; };
  RETURN_IF_ERROR(await_peers(parent, [&] { return parent.all_ranks(has_chosen); }));
  if (own.color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;

  int rank = 0;
  int size = 0;
  for (int peer = 0; peer < parent.size; ++peer) {
    const SplitChoice other = parent.seat(peer).split_choices[number % 2];
    if (other.color != own.color) continue;
    ++size;
    if (std::pair(other.key, peer) < std::pair(own.key, parent.rank)) ++rank;
  }
  return make_child(parent, suffix, rank, size, is_blocking, handle);
}

// A non-blocking split or shrink returns success at once, and its parent is then in progress.
ncclResult_t submit_for_parent(const CommunicatorPtr& parent, std::function<ncclResult_t()> run) {
  parent->revoke_is_recent = false;
  const ncclResult_t result = submit(Job{parent, std::move(run)});
  return result == ncclInProgress ? ncclSuccess : result;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

// The id is the path of the communicator's file, so ranks that were given different folders still
// meet. If that is too long, it is only the file's name, and each rank looks in its own folder.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  char name[32];
  snprintf(name, sizeof name, "communicator-%08x%08x", random(), random());
  const std::string path = std::filesystem::absolute(own_folder() / name);
  const std::string text = path.size() < sizeof id->internal ? path : name;
  *id = {};
  text.copy(id->internal, text.size());
  return ncclSuccess;
}

// The caller gets the handle before the wait begins (init.cc, ncclCommInitRankDev).
ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *handle = nullptr;
  if (use_device()) return fail_group(ncclUnhandledCudaError);
  if (rank < 0 || rank >= size) return fail_group(ncclInvalidArgument);
  const CommunicatorPtr communicator =
      make_communicator(own_folder() / id.internal, rank, size, current_device(),
                        is_configured_blocking(config, true));
  if (!communicator) return fail_group(ncclSystemError);
  *handle = communicator->handle;
  const uint64_t host = this_host();
  return submit(Job{communicator, [=] { return initialise(*communicator, host); }});
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* handle, int size, int rank, int,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(handle, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t parent_handle, int color, int key, ncclComm_t* handle,
                           ncclConfig_t* config) {
  const CommunicatorPtr parent = find_communicator(parent_handle, __func__);
  if (!parent) return fail_group(ncclInvalidArgument);
  if (const ncclResult_t error = parent->check_ready()) return fail_group(error);
  *handle = nullptr;
  const bool is_blocking = is_configured_blocking(config, parent->is_blocking);
  const std::string suffix =
      " split " + std::to_string(++parent->splits_called) + " color " + std::to_string(color);
  return submit_for_parent(
      parent, [=] { return split(*parent, {color, key}, suffix, is_blocking, handle); });
}

// With NCCL_SHRINK_ABORT the parent's kernels are ended first, and the parent is not left aborted
// (init.cc, ncclCommShrink).
ncclResult_t ncclCommShrink(ncclComm_t parent_handle, int* excluded, int excluded_count,
                            ncclComm_t* handle, ncclConfig_t* config, int flags) {
  const CommunicatorPtr parent = find_communicator(parent_handle, __func__);
  if (!parent) return fail_group(ncclInvalidArgument);
  if (flags & NCCL_SHRINK_ABORT) end_kernels(*parent);
  if (const ncclResult_t error = parent->check_ready()) return fail_group(error);
  *handle = nullptr;
  const bool is_blocking = is_configured_blocking(config, parent->is_blocking);
  const int size = parent->size - excluded_count;
  int rank = parent->rank;
  std::string suffix = " without";
  std::sort(excluded, excluded + excluded_count);
  for (int index = 0; index < excluded_count; ++index) {
    if (excluded[index] == parent->rank) return fail_group(ncclInvalidArgument);
    if (excluded[index] < parent->rank) --rank;
    suffix += " " + std::to_string(excluded[index]);
  }
  suffix += " time " + std::to_string(++parent->shrinks_called[suffix]);
  return submit_for_parent(
      parent, [=] { return make_child(*parent, suffix, rank, size, is_blocking, handle); });
}

}  // extern "C"
