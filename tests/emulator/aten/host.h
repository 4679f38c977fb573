// Views of CUDA tensors as CPU tensors, and the running of CPU kernels in a stream's order.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

#include "cuda/streams.h"

namespace emulator {

using Values = std::vector<c10::IValue>;

// While this lives, ops bypass autograd, autocast and Python's modes, as they do inside a kernel.
struct InsideKernel {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// Returns the value with each tensor in it, also inside a list, replaced.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace);

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);

// Returns a CPU tensor on a CUDA tensor's memory, or a copy of a CPU tensor. Like a real kernel's
// pointer, the view does not keep the memory. Python has never seen either result, so a stream's
// thread can drop it without the GIL.
at::Tensor on_host(const at::Tensor& tensor);

// Returns a CPU tensor of zeros with the same layout as a CUDA tensor, or a copy of a CPU tensor.
at::Tensor stand_in(const at::Tensor& tensor);

Stream& current_stream();

// Runs the kernel in its turn. If it throws, that is a complaint and a device-side assert.
void launch_kernel(Stream& stream, Task kernel);

}  // namespace emulator
