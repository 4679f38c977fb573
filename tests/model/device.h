// "toy", an accelerator whose memory is the host's and whose streams are threads.
//
// Copies on the device and collectives only enqueue. Reading a value spins until the stream has
// got there. Arithmetic falls back to the CPU, so it waits for the stream too, as CUDA's does not.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace toy {

constexpr auto kToy = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 8;

inline std::atomic<bool> capturing{false};
inline std::atomic<bool> capture_spoilt{false};
inline std::atomic<bool> touched{false};
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local int64_t current_stream = 0;

// The host burns a core while it waits for the device. The device's own waits cost little.
inline void spin(const std::function<bool()>& until) {
  while (!until())
    sched_yield();
}
inline void idle(const std::function<bool()>& until) {
  while (!until())
    usleep(500);
}

class Stream {
 public:
  int64_t enqueue(std::function<void()> kernel) {
    std::lock_guard<std::mutex> lock(mutex_);
    kernels_.push_back(std::move(kernel));
    if (!std::exchange(running_, true)) std::thread([this] { run(); }).detach();
    return ++enqueued;
  }

  std::atomic<int64_t> enqueued{0};
  std::atomic<int64_t> done{0};

 private:
  void run() {
    for (std::function<void()> kernel;; ++done) {
      {
        std::lock_guard<std::mutex> lock(mutex_);
        running_ = !kernels_.empty();
        if (!running_) return;
        kernel = std::move(kernels_.front());
        kernels_.pop_front();
      }
      kernel();
    }
  }
  std::mutex mutex_;
  std::deque<std::function<void()>> kernels_;
  bool running_ = false;
};

inline std::mutex streams_mutex;
inline auto& streams = *new std::deque<Stream>(1);

inline Stream& stream(int64_t id) {
  std::lock_guard<std::mutex> lock(streams_mutex);
  return streams[id];
}
inline int64_t new_stream() {
  std::lock_guard<std::mutex> lock(streams_mutex);
  streams.emplace_back();
  return streams.size() - 1;
}

struct Event {
  explicit Event(int64_t id = current_stream) : on(&stream(id)), ticket(on->enqueued) {}
  bool reached() const { return on->done >= ticket; }
  bool query() const {
    if (capturing) capture_spoilt = true;
    return reached();
  }
  void block(int64_t id) const {
    if (!reached()) stream(id).enqueue([*this] { idle([&] { return reached(); }); });
  }
  void synchronize() const {
    spin([&] { return reached(); });
  }
  Stream* on;
  int64_t ticket;
};

inline void synchronize_device() {
  std::vector<Event> ends;
  std::unique_lock<std::mutex> lock(streams_mutex);
  const int64_t count = streams.size();
  lock.unlock();
  for (int64_t id = 0; id < count; ++id)
    ends.emplace_back(id);
  for (auto& end : ends)
    end.synchronize();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  static c10::Stream wrap(Device device, int64_t id) {
    const Index index = device.has_index() ? device.index() : current_device;
    return c10::Stream(c10::Stream::UNSAFE, Device(kToy, index), id);
  }
  c10::DeviceType type() const override { return kToy; }
  Device getDevice() const override { return {kToy, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }
  Index deviceCount() const noexcept override { return kDevices; }
  c10::Stream getStream(Device device) const override { return wrap(device, current_stream); }
  c10::Stream getDefaultStream(Device device) const override { return wrap(device, 0); }
  c10::Stream getNewStream(Device device, int) const override { return wrap(device, new_stream()); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override {
    static const int64_t pooled = new_stream();
    return wrap(device, pooled);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return wrap(next.device(), std::exchange(current_stream, next.id()));
  }
  void record(void** event, const c10::Stream& on, Index, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event(on.id())));
  }
  void destroyEvent(void* event, Index) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event) static_cast<Event*>(event)->block(on.id());
  }
  bool queryEvent(void* event) const override {
    return !event || static_cast<Event*>(event)->query();
  }
  void synchronizeEvent(void* event) const override {
    if (event) static_cast<Event*>(event)->synchronize();
  }
  bool queryStream(const c10::Stream& on) const override { return Event(on.id()).query(); }
  void synchronizeStream(const c10::Stream& on) const override { Event(on.id()).synchronize(); }
  void synchronizeDevice(Index) const override { synchronize_device(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Nothing is ever freed, so a kernel needs to hold no tensor, and so never needs the GIL.
struct Allocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    touched = true;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < 1 << 30, "the toy device is out of memory");
    return {calloc(bytes + 1, 1), c10::Device(kToy, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};
inline Allocator allocator;
REGISTER_ALLOCATOR(kToy, &allocator);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return touched; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
};

// The same memory, as a CPU tensor that owns nothing.
inline at::Tensor raw(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       at::dtype(tensor.scalar_type()));
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &allocator, keys,
                                           c10::dtype_or_default(dtype));
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> layout, std::optional<at::Device> device,
                        std::optional<bool> pinned, std::optional<at::MemoryFormat>) {
  return empty_strided(size, c10::contiguous_strides(size), dtype, layout, device, pinned);
}

inline const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                                std::optional<at::MemoryFormat>) {
  auto* impl = self.unsafeGetTensorImpl();
  const size_t bytes = (self.storage_offset() + c10::multiply_integers(size)) * self.element_size();
  if (auto& storage = self.storage(); bytes > storage.nbytes()) {
    c10::DeviceGuard guard(self.device());
    Event().synchronize();
    auto larger = allocator.allocate(bytes);
    memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  impl->set_sizes_contiguous(size);
  return self;
}

inline at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  auto kernel = [source = raw(from), target = raw(to)] { target.copy_(source); };
  if (from.is_cpu() || to.is_cpu()) {
    Event().synchronize();
    kernel();
  } else {
    stream(current_stream).enqueue(kernel);
  }
  return to;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", [](const at::Tensor& from, const at::Tensor& to) {
    return copy(from, to.sizes() == from.sizes() ? to : resize(to, from.sizes(), {}), false);
  });
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("set_.source_Storage", [](at::Tensor& self, at::Storage storage) -> at::Tensor& {
    int64_t size = storage.nbytes() / self.itemsize();
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    self.unsafeGetTensorImpl()->set_sizes_contiguous({size});
    return self;
  });
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("record_stream", [](at::Tensor&, at::Stream) {});
}

inline void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace toy
