// One call of an aten op on CUDA tensors, which its CPU kernel computes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace emulator {

// The boxed kernel for the CUDA key. On an idle stream it computes at once. On a busy one it finds
// the shapes of the results and queues the op, so that the host runs ahead as it does on a GPU.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace emulator
