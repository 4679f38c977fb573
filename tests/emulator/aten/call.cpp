#include "aten/call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAGuard.h>

#include <optional>

#include "aten/host.h"
#include "cuda/devices.h"

namespace emulator {
namespace {

// Returns the device that the op runs on, and refuses a mixture as the real kernels do.
at::Device device_of_call(const c10::FunctionSchema& schema, const Values& arguments) {
  const std::vector<at::Tensor> tensors = tensors_in(arguments);
  const auto first = std::ranges::find_if(tensors, [](auto& each) { return each.is_cuda(); });
  if (first == tensors.end()) {
    const auto named = std::ranges::find_if(arguments, [](auto& each) { return each.isDevice(); });
    return named == arguments.end() ? at::Device(at::kCUDA) : named->toDevice();
  }
  const std::string& name = schema.name();
  const bool takes_cpu_tensors = name == "aten::index" || name == "aten::_index_put_impl_" ||
                                 name.starts_with("aten::_foreach");
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() && (takes_cpu_tensors || tensor.dim() == 0)) continue;
    TORCH_CHECK(tensor.device() == first->device(),
                "Expected all tensors to be on the same device, but found ", first->device(),
                " and ", tensor.device(), " in ", name);
  }
  return first->device();
}

// Copies what a CPU kernel has returned into the memory of the tensors that the caller was given.
void deliver(const Values& targets, const Values& results) {
  for (size_t index = 0; index < targets.size(); ++index) {
    const std::vector<at::Tensor> to = tensors_in(targets[index]);
    const std::vector<at::Tensor> from = tensors_in(results[index]);
    for (size_t each = 0; each < to.size(); ++each) {
      TORCH_CHECK(to[each].sizes() == from.at(each).sizes(), "a result has an unforeseen shape");
      to[each].copy_(from[each]);
    }
  }
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, Values arguments, at::Device device)
      : op_(op), arguments_(std::move(arguments)), device_(device), stream_(current_stream()) {}

  Values run() {
    if (!stream_.is_idle() || stream_.capture) {
      if (std::optional<Values> results = run_later()) return *results;
      trace("%s waits for its stream", op_.schema().name().c_str());
      C10_CUDA_CHECK(cudaStreamSynchronize(&stream_));
    }
    return run_now();
  }

 private:
  Values run_now() {
    const Values inputs = cpu_arguments(on_host, /*draws=*/true);
    Values computed = inputs;
    op_.callBoxed(computed);
    for (size_t index : resize_outputs_like(inputs)) {
      on_host(arguments_[index].toTensor()).copy_(inputs[index].toTensor());
    }
    Values targets;
    const Values results = make_results_like(computed, targets);
    deliver(targets, computed);
    return results;
  }

  // A trial on zeros gives the shapes. The Meta kernels would too, but many of them are written in
  // Python, and would take the GIL and run signal handlers where a real kernel does neither.
  std::optional<Values> run_later() {
    if (needs_values()) return std::nullopt;
    const Values stand_ins = cpu_arguments(stand_in, /*draws=*/false);
    Values shapes = stand_ins;
    try {
      op_.callBoxed(shapes);
    } catch (const std::exception&) {
      return std::nullopt;  // The real values will show whether the caller is at fault.
    }
    for (const c10::IValue& shape : shapes) {
      if (!shape.isTensor() && !shape.isTensorList()) return std::nullopt;
    }
    resize_outputs_like(stand_ins);
    Values targets;
    const Values results = make_results_like(shapes, targets);
    launch_kernel(stream_, [op = op_, inputs = cpu_arguments(on_host, /*draws=*/true), targets] {
      Values computed = inputs;
      op.callBoxed(computed);
      deliver(targets, computed);
    });
    return results;
  }

  // Says whether the shape of a result depends on values, so that a real kernel syncs too.
  bool needs_values() const {
    if (op_.schema().name() == "aten::index") {
      return std::ranges::any_of(tensors_in(arguments_[1]), [](const at::Tensor& index) {
        return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
      });
    }
    return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
  }

  Values cpu_arguments(at::Tensor (*convert)(const at::Tensor&), bool draws) const {
    Values converted;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const c10::IValue& argument = arguments_[index];
      if (op_.schema().arguments()[index].name() == "generator") {
        converted.push_back(at::detail::createCPUGenerator(draws ? draw_seed(argument) : 0));
      } else if (argument.isDevice()) {
        converted.push_back(at::Device(at::kCPU));
      } else {
        converted.push_back(map_tensors(argument, convert));
      }
    }
    return converted;
  }

  // The CUDA generator's state decides the random numbers, and moves on with each op.
  uint64_t draw_seed(const c10::IValue& given) const {
    if (stream_.capture) return 0;  // torch does not show a generator's state during a capture.
    at::Generator generator = given.isNone()
                                  ? at::detail::getCUDAHooks().getDefaultGenerator(device_.index())
                                  : given.toGenerator();
    const uint64_t offset = generator.get_offset();
    generator.set_offset(offset + 4);
    return generator.current_seed() + 1000003 * offset;
  }

  // The CPU kernel may have resized an out= argument. Returns the positions of those that it has.
  std::vector<size_t> resize_outputs_like(const Values& used) const {
    std::vector<size_t> resized;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (!op_.schema().arguments()[index].is_out() || !arguments_[index].isTensor()) continue;
      const at::Tensor& output = arguments_[index].toTensor();
      const at::IntArrayRef sizes = used[index].toTensor().sizes();
      if (output.is_cuda() && output.sizes() != sizes) {
        output.resize_(sizes);
        resized.push_back(index);
      }
    }
    return resized;
  }

  // Returns the caller's results. `targets` gets a host view of each one that has to be filled.
  Values make_results_like(const Values& computed, Values& targets) const {
    Values results;
    for (size_t index = 0; index < computed.size(); ++index) {
      if (const c10::IValue* argument = argument_returned_as(index)) {
        results.push_back(*argument);
        targets.emplace_back();
        continue;
      }
      results.push_back(map_tensors(computed[index], [this](const at::Tensor& like) {
        return at::empty_strided(like.sizes(), like.strides(), like.options().device(device_));
      }));
      targets.push_back(map_tensors(results.back(), on_host));
    }
    return results;
  }

  const c10::IValue* argument_returned_as(size_t result) const {
    const c10::AliasInfo* alias = op_.schema().returns()[result].alias_info();
    for (size_t index = 0; alias && index < arguments_.size(); ++index) {
      const c10::AliasInfo* other = op_.schema().arguments()[index].alias_info();
      if (other && *other == *alias) return &arguments_[index];
    }
    return nullptr;
  }

  const c10::OperatorHandle& op_;
  const Values arguments_;
  const at::Device device_;
  Stream& stream_;
};

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  InsideKernel inside;
  Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const c10::cuda::CUDAGuard guard(device_of_call(op.schema(), arguments));
  C10_CUDA_CHECK(use_device());
  for (c10::IValue& result : Call(op, std::move(arguments), guard.current_device()).run()) {
    stack->push_back(std::move(result));
  }
}

}  // namespace emulator
