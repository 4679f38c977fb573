#include "aten/host.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "cuda/devices.h"

namespace emulator {
namespace {

at::Tensor copy_of_cpu_tensor(const at::Tensor& tensor) {
  at::Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

}  // namespace

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, replace));
  }
  return list;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      tensors.push_back(value.toTensor());
    } else if (value.isList()) {
      const std::vector<at::Tensor> inner = tensors_in(value.toListRef());
      tensors.insert(tensors.end(), inner.begin(), inner.end());
    }
  }
  return tensors;
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return copy_of_cpu_tensor(tensor);
  if (tensor.numel() == 0) return stand_in(tensor);
  const auto options = tensor.options().device(at::kCPU);
  at::Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor stand_in(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return copy_of_cpu_tensor(tensor);
  const auto options = tensor.options().device(at::kCPU);
  at::Tensor zeros = at::empty_strided(tensor.sizes(), tensor.strides(), options);
  if (zeros.numel() > 0) memset(zeros.data_ptr(), 0, zeros.storage().nbytes());
  return zeros;
}

Stream& current_stream() {
  return stream_of(c10::cuda::getCurrentCUDAStream());
}

void launch_kernel(Stream& stream, Task kernel) {
  stream.enqueue([kernel = std::move(kernel)] {
    InsideKernel inside;
    try {
      kernel();
    } catch (const c10::Error& error) {
      complain("failed kernel: %.300s", error.what_without_backtrace());
      poison();
    } catch (const std::exception& error) {
      complain("failed kernel: %.300s", error.what());
      poison();
    }
  });
}

}  // namespace emulator
