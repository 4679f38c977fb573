// A backend for the toy device, over real processes. Data moves through files.
//
// It stands for any accelerator's backend that pglife has no adapter of its own for. Its calls only
// enqueue, it has no watchdog, connecting cannot be interrupted, and after an abort it goes on
// taking calls and gives garbage.
#include "device.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <fstream>

namespace toy {

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;
using Future = c10::ivalue::Future;
using Kernel = std::function<void()>;

// The faults that a test can switch on.
std::atomic<bool> abort_hangs{false};
std::atomic<bool> connect_hangs{false};
std::atomic<int> aborts_begun{0};
std::atomic<int> aborts_awaited{0};

std::atomic<int> live_graphs{0};

// A folder that the ranks of one group share, with a file for each message.
struct Communicator {
  bool has(const std::string& name) const { return access((folder + name).c_str(), F_OK) == 0; }

  void put(const std::string& name, const at::Tensor& data = {}) const {
    const auto partial = c10::str(folder, name, ".", getpid());
    std::ofstream file(partial, std::ios::binary);
    if (data.defined()) file.write(static_cast<char*>(data.data_ptr()), data.nbytes());
    file.close();
    rename(partial.c_str(), (folder + name).c_str());
  }

  // An aborted kernel ends at once, and leaves garbage.
  void get(const std::string& name, const at::Tensor& data = {}) const {
    idle([&] { return aborted || has(name); });
    if (!data.defined()) return;
    if (aborted) {
      memset(data.data_ptr(), 0x4b, data.nbytes());
    } else {
      std::ifstream file(folder + name, std::ios::binary);
      file.read(static_cast<char*>(data.data_ptr()), data.nbytes());
    }
  }

  std::string folder;
  std::atomic<bool> aborted{false};
};

struct ToyWork : Work {
  ToyWork(Event end, Tensors outputs) : end(end), outputs(std::move(outputs)) {}

  bool isCompleted() override { return end.query(); }

  bool wait(std::chrono::milliseconds) override {
    end.block(current_stream);
    if (blocks_host) Event().synchronize();
    return true;
  }

  c10::intrusive_ptr<Future> getFuture() override { return future; }

  Event end;
  Tensors outputs;
  bool blocks_host = false;
  c10::intrusive_ptr<Future> future;
};

class Model : public Backend {
 public:
  Model(c10::intrusive_ptr<Store> store, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size),
        options(c10::make_intrusive<Options>("anymodel", timeout)),
        store_(std::move(store)) {}

  const std::string getBackendName() const override { return "anymodel"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void eagerConnectSingleDevice(at::Device on) override { connect(on.index()); }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& opts) override {
    return reduce_all("all_reduce", tensors[0], opts.reduceOp == ReduceOp::MAX, opts.asyncOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& opts) override {
    WorkPtr last;
    for (auto& each : tensors) {
      last = reduce_all("allreduce_coalesced", each, false, opts.asyncOp);
    }
    return last;
  }

  WorkPtr barrier(const BarrierOptions& opts) override {
    const c10::Device on(kToy, opts.device_ids.empty() ? likely_device() : opts.device_ids[0]);
    return reduce_all("barrier", empty({1}, at::kFloat, {}, on, {}, {}), false, opts.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& opts) override {
    const auto take_root = [out = raw(tensors[0]), root = opts.rootRank](Tensors& all) {
      out.copy_(all[root]);
    };
    return collective("broadcast", tensors[0], tensors, opts.asyncOp, take_root);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const AllgatherOptions& opts) override {
    Tensors out;
    for (auto& each : outputs[0]) {
      out.push_back(raw(each));
    }
    return collective("all_gather", inputs[0], outputs[0], opts.asyncOp, [out](Tensors& all) {
      for (size_t rank = 0; rank < out.size(); ++rank) {
        out[rank].copy_(all[rank].view_as(out[rank]));
      }
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const AllgatherOptions& opts) override {
    std::vector<Tensors> parts{output.view(-1).chunk(getSize())};
    Tensors inputs{input};
    return allgather(parts, inputs, opts);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return transfer(tensors[0], getRank(), peer);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return transfer(tensors[0], peer, getRank());
  }

  void startCoalescing() override { batch_.emplace(); }

  WorkPtr endCoalescing() override {
    auto batch = *std::exchange(batch_, std::nullopt);
    if (batch.empty()) return nullptr;
    connect(current_device);
    return launch(stream_, {}, kernel_for(batch));
  }

  void abort() override {
    ++aborts_begun;
    idle([] { return aborts_begun >= aborts_awaited && !abort_hangs; });
    communicator_->aborted = true;
  }

  void shutdown() override {
    Event(stream_).synchronize();
    idle([&] { return !was_captured_ || live_graphs == 0; });
  }

#if TORCH_VERSION_MINOR >= 13
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& opts) override {
    const auto own = std::ranges::find(ranks, getRank());
    if (own == ranks.end()) return nullptr;
    auto child =
        c10::make_intrusive<Model>(store, own - ranks.begin(), ranks.size(), opts->timeout);
    child->prefix_ = c10::str(prefix_, "split", ++children_, "of", ranks[0]);
    child->connect(likely_device());
    return child;
  }

  c10::intrusive_ptr<Backend> shrink(const std::vector<int64_t>& excluded, int,
                                     const c10::intrusive_ptr<Options>&) override {
    std::vector<int> kept;
    for (int rank = 0; rank < getSize(); ++rank) {
      if (std::ranges::count(excluded, rank) == 0) kept.push_back(rank);
    }
    return split(store_, kept, options);
  }
#endif

  bool is_aborted() const { return communicator_->aborted; }

  c10::intrusive_ptr<Options> options;
  int device = -1;  // The device on which it has connected, once it has.

 private:
  struct Transfer {
    at::Tensor data;
    std::string name;
    bool sends;
  };

  int likely_device() const { return device >= 0 ? device : getRank() % kDevices; }

  void connect(int on) {
    if (device >= 0) return;
    if (getRank() == 0) {
      auto folder = c10::str(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "/toyXXXXXX");
      store_->set(prefix_ + "id", std::string(mkdtemp(folder.data())) + "/");
    }
    communicator_->folder = store_->get_to_str(prefix_ + "id");
    communicator_->put(c10::str("here", getRank()));
    for (int rank = 0; rank < getSize(); ++rank) {
      idle([&] { return !connect_hangs && communicator_->has(c10::str("here", rank)); });
    }
    device = on;
  }

  WorkPtr reduce_all(const std::string& name, const at::Tensor& tensor, bool maximum, bool async) {
    return collective(name, tensor, {tensor}, async, [out = raw(tensor), maximum](Tensors& all) {
      out.copy_(all[0]);
      for (size_t rank = 1; rank < all.size(); ++rank) {
        out.copy_(maximum ? out.maximum(all[rank]) : out.add(all[rank]));
      }
    });
  }

  // Each rank gets every rank's input, and combines them. A call that is not async gives no Work.
  WorkPtr collective(const std::string& name, const at::Tensor& input, Tensors outputs, bool async,
                     std::function<void(Tensors&)> combine) {
    connect(input.device().index());
    if (!capturing) ++collectives_;
    // Calls of different names or sizes never meet.
    const auto stem = c10::str(collectives_.load(), name, input.nbytes(), "from");
    auto kernel = [=, in = raw(input), comm = communicator_, own = getRank(), size = getSize()] {
      Tensors all;
      comm->put(c10::str(stem, own), in.contiguous());
      for (int rank = 0; rank < size; ++rank) {
        comm->get(c10::str(stem, rank), all.emplace_back(in.new_empty(in.sizes())));
      }
      combine(all);
    };
    const int64_t on = async ? stream_ : current_stream;
    Event(stream_).block(on);
    auto work = launch(on, std::move(outputs), kernel);
    work->blocks_host = name == "barrier";
    if (async) return work;
    Event().block(stream_);
    if (work->blocks_host) Event().synchronize();
    return nullptr;
  }

  WorkPtr transfer(const at::Tensor& tensor, int from, int to) {
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    const bool sends = from == getRank();
    const int peer = sends ? to : from;
    Transfer made{raw(tensor), c10::str(++transfers_[{from, to}], "from", from, "to", to), sends};
    if (batch_) {
      batch_->push_back(made);
      return nullptr;
    }
    connect(tensor.device().index());
    if (!peer_streams_.contains(peer)) peer_streams_[peer] = new_stream();
    return launch(peer_streams_[peer], {tensor}, kernel_for({made}));
  }

  // A send ends only once its receiver has asked for it, with a file whose name ends in "?".
  Kernel kernel_for(const std::vector<Transfer>& transfers) {
    return [transfers, comm = communicator_] {
      for (auto& each : transfers) {
        each.sends ? comm->put(each.name, each.data) : comm->put(each.name + "?");
      }
      for (auto& each : transfers) {
        each.sends ? comm->get(each.name + "?") : comm->get(each.name, each.data);
      }
    };
  }

  c10::intrusive_ptr<ToyWork> launch(int64_t on, Tensors outputs, Kernel kernel) {
    if (capturing) {
      was_captured_ = true;
    } else {
      Event().block(on);
      stream(on).enqueue(std::move(kernel));
    }
    auto work = c10::make_intrusive<ToyWork>(Event(on), outputs);
    // The future is complete at once, and makes whoever waits for it wait for the stream.
    const auto before = std::exchange(current_stream, on);
    std::vector<c10::Device> devices;
    if (!outputs.empty()) devices.push_back(outputs[0].device());
    work->future = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices);
    work->future->markCompleted(outputs);
    current_stream = before;
    return work;
  }

  c10::intrusive_ptr<Store> store_;
  std::string prefix_;
  const int64_t stream_ = new_stream();
  std::shared_ptr<Communicator> communicator_ = std::make_shared<Communicator>();
  std::atomic<uint64_t> collectives_{0};
  std::atomic<bool> was_captured_{false};
  int children_ = 0;
  std::map<std::pair<int, int>, int> transfers_;
  std::map<int, int64_t> peer_streams_;
  std::optional<std::vector<Transfer>> batch_;
};

// A graph holds one of these for as long as it lives.
struct Captured {
  Captured() { ++live_graphs; }
  ~Captured() { --live_graphs; }
};

// Returns whether the device was queried since the last call, which spoils a capture.
bool set_capturing(bool value) {
  capturing = value;
  return capture_spoilt.exchange(false);
}

void compute(double seconds) {
  stream(current_stream).enqueue([=] { usleep(seconds * 1e6); });
}

PYBIND11_MODULE(toy_native, m) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  py::class_<Model, Backend, c10::intrusive_ptr<Model>>(m, "Model")
      .def(py::init<c10::intrusive_ptr<Store>, int, int, std::chrono::milliseconds>())
      .def("is_aborted", &Model::is_aborted)
      .def_readonly("options", &Model::options)
      .def_readonly("device", &Model::device);
  py::class_<Captured>(m, "Captured").def(py::init<>());
  m.def("set_abort_hangs", [](bool value) { abort_hangs = value; });
  m.def("set_aborts_wait_for_each_other", [](int count) { aborts_awaited = aborts_begun + count; });
  m.def("set_connect_hangs", [](bool value) { connect_hangs = value; });
  m.def("set_capturing", set_capturing);
  m.def("is_capturing", [] { return capturing.load(); });
  m.def("is_touched", [] { return touched.load(); });
  m.def("synchronize_holding_the_gil", synchronize_device);
  m.def("compute", compute);
}

}  // namespace toy
