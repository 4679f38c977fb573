#include "nccl/group_calls.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>
#include <utility>

#include "cuda/devices.h"
#include "nccl/connecting.h"
#include "nccl/kernels.h"

namespace emulator {
namespace {

struct Group {
  std::vector<Job> jobs;
  Operations operations;
  ncclResult_t error = ncclSuccess;
};

thread_local int group_depth = 0;
thread_local Group open_group;

// Several jobs get a thread each (group.cc, asyncJobLaunch).
ncclResult_t run_jobs(const std::vector<Job>& jobs) {
  if (jobs.size() == 1) return jobs[0].run();
  std::vector<std::future<ncclResult_t>> running;
  for (const Job& job : jobs) {
    running.push_back(std::async(std::launch::async, job.run));
  }
  ncclResult_t first_error = ncclSuccess;
  for (auto& each : running) {
    const ncclResult_t result = each.get();
    if (first_error == ncclSuccess) first_error = result;
  }
  return first_error;
}

// Nothing is launched until everything has connected (group.cc, groupLaunch).
ncclResult_t run_group(const Group& group) {
  RETURN_IF_ERROR(run_jobs(group.jobs));
  RETURN_IF_ERROR(connect(group.operations));
  std::map<ncclComm_t, Operations> by_communicator;
  for (const Operation& operation : group.operations) {
    by_communicator[operation.communicator->handle].push_back(operation);
  }
  for (const auto& [handle, operations] : by_communicator) {
    if (sticky_error()) return ncclUnhandledCudaError;
    launch(operations);
  }
  return ncclSuccess;
}

std::set<CommunicatorPtr> communicators_of(const Group& group) {
  std::set<CommunicatorPtr> communicators;
  for (const Job& job : group.jobs) {
    communicators.insert(job.communicator);
  }
  for (const Operation& operation : group.operations) {
    communicators.insert(operation.communicator);
  }
  return communicators;
}

// The caller learns the outcome from ncclCommGetAsyncError (group.cc, ncclGroupEndInternal).
void run_in_background(const Group& group, const std::set<CommunicatorPtr>& communicators) {
  for (const CommunicatorPtr& communicator : communicators) {
    communicator->call_result = ncclInProgress;
    ++communicator->background_calls;
  }
  const Task call = [group, communicators] {
    const ncclResult_t result = run_group(group);
    for (const CommunicatorPtr& communicator : communicators) {
      communicator->call_result = result;
      --communicator->background_calls;
      communicator->wake();
    }
  };
  // NCCL starts a thread for every call. A call that waits for nobody is the same without one.
  if (group.jobs.empty() && std::ranges::none_of(group.operations, needs_connecting)) {
    call();
  } else {
    start_thread("emulator-nccl", call);
  }
}

ncclResult_t finish_group(const Group& group) {
  RETURN_IF_ERROR(group.error);
  const std::set<CommunicatorPtr> communicators = communicators_of(group);
  if (communicators.empty()) return ncclSuccess;
  const bool blocks = std::ranges::any_of(group.jobs, &Job::always_blocks) ||
                      std::ranges::any_of(communicators, &Communicator::is_blocking);
  if (blocks) return run_group(group);
  run_in_background(group, communicators);
  return ncclInProgress;
}

}  // namespace

ncclResult_t submit(Job job) {
  ncclGroupStart();
  open_group.jobs.push_back(std::move(job));
  return ncclGroupEnd();
}

ncclResult_t submit(Operation operation) {
  ncclGroupStart();
  open_group.operations.push_back(std::move(operation));
  return ncclGroupEnd();
}

ncclResult_t fail_group(ncclResult_t error) {
  if (group_depth > 0) open_group.error = error;
  return error;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return refuse(ncclInvalidUsage, "ncclGroupEnd: not in a group call");
  if (--group_depth > 0) return ncclSuccess;
  return finish_group(std::exchange(open_group, {}));
}

}  // extern "C"
