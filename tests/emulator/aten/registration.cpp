// Replaces the CUDA kernel of each aten op that can also run on the CPU.
#include <ATen/ops/copy_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "aten/call.h"
#include "aten/host.h"
#include "cuda/devices.h"

namespace emulator {
namespace {

// These launch no kernel, so torch's own code for CUDA runs, with its allocator and its syncs.
const std::set<std::string> kLeftToTorch = {
    "aten::empty",       "aten::empty_strided",        "aten::resize_",       "aten::set_",
    "aten::is_set_to",   "aten::_local_scalar_dense",  "aten::record_stream", "aten::is_pinned",
    "aten::_pin_memory", "aten::_efficientzerotensor",
};

const std::set<std::string> kReplacedByHand = {"aten::copy_", "aten::native_dropout"};

bool returns_a_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

bool should_run_on_cpu(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || !op.hasSchema() || returns_a_view(op.schema())) return false;
  if (kLeftToTorch.contains(name) || kReplacedByHand.contains(name)) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
          op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd));
}

// Only a copy within one device needs a kernel. torch turns the others into cudaMemcpyAsync.
at::Tensor& copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (!target.is_cuda() || target.device() != source.device()) {
    return at::native::copy_(target, source, non_blocking);
  }
  InsideKernel inside;
  const c10::cuda::CUDAGuard guard(target.device());
  C10_CUDA_CHECK(use_device());
  launch_kernel(
      current_stream(),
      [to = on_host(target), from = on_host(source).expand(target.sizes())] { to.copy_(from); });
  return target;
}

// The CPU's dropout is made of other ops. Given CUDA tensors, those use the CUDA generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double probability,
                                           std::optional<bool> is_training) {
  return at::native::native_dropout_cpu(input, probability, is_training);
}

// torch would warn that kernels are being overridden.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" void emulator_register_kernels() {
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (should_run_on_cpu(*dispatcher.findOp(name))) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
  }
  library->impl("copy_", copy);
  library->impl("native_dropout", dropout);
}
