// A model of NCCL for the toy device, over real processes. Data moves through files.
//
// Calls only enqueue. Connecting cannot be interrupted. An aborted operation gives garbage. The
// kinds "old" and "new" have torch's watchdog, which reads TORCH_NCCL_ASYNC_ERROR_HANDLING.
#include "device.h"

#include <c10/util/thread_name.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <fstream>

namespace toy {

using namespace c10d;
using Clock = std::chrono::steady_clock;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;
using Future = c10::ivalue::Future;

std::atomic<bool> abort_hangs{false}, connect_hangs{false}, connects_pairs{false};
std::atomic<int> live_graphs{0}, aborts_begun{0}, aborts_awaited{0};

int variable(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

struct Entry {  // of the old NCCL's flight recorder
  std::string group, name, thread;
  uint64_t number;
  bool is_p2p;
  int64_t created;
  std::atomic<bool> retired{false};
};
std::mutex entries_mutex;
auto& entries = *new std::deque<Entry>;

struct Communicator {
  bool has(const std::string& name) const { return !access((folder + name).c_str(), F_OK); }
  void put(const std::string& name, const at::Tensor& data = {}) const {
    const auto partial = c10::str(folder, name, ".", getpid());
    std::ofstream file(partial, std::ios::binary);
    if (data.defined()) file.write(static_cast<char*>(data.data_ptr()), data.nbytes());
    file.close();
    rename(partial.c_str(), (folder + name).c_str());
  }
  // An aborted kernel ends at once, with whatever happens to be in its buffer.
  void get(const std::string& name, const at::Tensor& data = {}) const {
    idle([&] { return aborted || has(name); });
    if (!data.defined()) return;
    if (aborted) memset(data.data_ptr(), 0x4b, data.nbytes());
    else std::ifstream(folder + name, std::ios::binary).read(static_cast<char*>(data.data_ptr()), data.nbytes());
  }
  std::string folder;
  std::atomic<bool> aborted{false};
};

struct ToyWork : Work {
  ToyWork(Event end, Tensors outputs, bool blocks, c10::intrusive_ptr<Future> result)
      : end(end), outputs(std::move(outputs)), blocks(blocks), ended(std::move(result)) {}
  bool isCompleted() override { return end.query(); }
  bool wait(std::chrono::milliseconds) override {
    end.block(current_stream);
    if (blocks) Event().synchronize();
    return true;
  }
  c10::intrusive_ptr<Future> getFuture() override { return future; }
  c10::intrusive_ptr<Future> getFutureResult() override {
    TORCH_CHECK(ended, "Work::getFutureResult not implemented.");
    return ended;
  }
#if TORCH_VERSION_MINOR >= 16
  bool hasFutureResult() const override { return bool(ended); }
#endif
  Event end;
  Tensors outputs;
  bool blocks;
  c10::intrusive_ptr<Future> future, ended;
};

class Model : public Backend {
 public:
  Model(std::string kind, c10::intrusive_ptr<Store> store, int rank, int size,
        std::chrono::milliseconds timeout, std::string group)
      : Backend(rank, size), kind(std::move(kind)), store_(std::move(store)),
        options(c10::make_intrusive<Options>(this->kind, timeout)), group_(std::move(group)) {
    if (this->kind != "any") watchdog_ = std::thread([this] { watch(); });
  }
  ~Model() override {
    stopping_ = true;
    if (watchdog_.joinable()) watchdog_.join();
  }

  const std::string getBackendName() const override { return kind + "model"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  ErrorType getError() override { return error_; }
  void eagerConnectSingleDevice(at::Device on) override { connect(on.index()); }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& opts) override {
    return reduce_all("all_reduce", tensors[0], opts.reduceOp == ReduceOp::MAX, opts.asyncOp);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& opts) override {
    WorkPtr last;
    for (auto& each : tensors) last = reduce_all("allreduce_coalesced", each, false, opts.asyncOp);
    return last;
  }
  WorkPtr barrier(const BarrierOptions& opts) override {
    const int guess = device >= 0 ? device : getRank() % kDevices;
    const c10::Device on(kToy, opts.device_ids.empty() ? guess : opts.device_ids[0]);
    return reduce_all("all_reduce_barrier", empty({1}, at::kFloat, {}, on, {}, {}), false, opts.asyncOp);
  }
  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& opts) override {
    return collective("broadcast", tensors[0], tensors, opts.asyncOp,
                      [out = raw(tensors[0]), root = opts.rootRank](Tensors& all) { out.copy_(all[root]); });
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions& opts) override {
    Tensors out;
    for (auto& each : outputs[0]) out.push_back(raw(each));
    return collective("all_gather", inputs[0], outputs[0], opts.asyncOp, [out](Tensors& all) {
      for (size_t rank = 0; rank < out.size(); ++rank) out[rank].copy_(all[rank].view_as(out[rank]));
    });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& opts) override {
    std::vector<Tensors> parts{output.view(-1).chunk(getSize())};
    Tensors inputs{input};
    return allgather(parts, inputs, opts);
  }
  WorkPtr send(Tensors& tensors, int peer, int) override { return transfer(tensors[0], getRank(), peer); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return transfer(tensors[0], peer, getRank()); }

  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    auto batch = *std::exchange(batch_, std::nullopt);
    if (batch.empty()) return nullptr;
    connect(current_device);
    return launch("coalesced", true, stream_, {}, moving(batch));
  }

  void abort() override {
    stopping_ = true;
    ++aborts_begun;
    TORCH_CHECK_WITH(DistBackendError, !abort_raises, "the abort went wrong");
    idle([] { return aborts_begun >= aborts_awaited; });
    abort_communicator();
    if (kind == "new") error_ = ErrorType::COMM_ERROR;
  }
  void shutdown() override {
    Event(stream_).synchronize();
    idle([&] { return !captured_ || !live_graphs; });
    stopping_ = true;
  }

#if TORCH_VERSION_MINOR >= 13
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<Store>& store, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& opts) override {
    const int rank = std::find(ranks.begin(), ranks.end(), getRank()) - ranks.begin();
    if (rank == int(ranks.size())) return nullptr;
    auto child = c10::make_intrusive<Model>(kind, store, rank, ranks.size(), opts->timeout, opts->group_name);
    child->prefix_ = c10::str(prefix_, "split", ++children_, "of", ranks[0]);
    child->connect(device >= 0 ? device : getRank() % kDevices);
    return child;
  }
  c10::intrusive_ptr<Backend> shrink(const std::vector<int64_t>& excluded, int,
                                     const c10::intrusive_ptr<Options>&) override {
    std::vector<int> kept;
    for (int rank = 0; rank < getSize(); ++rank)
      if (!std::count(excluded.begin(), excluded.end(), rank)) kept.push_back(rank);
    return split(store_, kept, options);
  }
#endif

  const std::string kind;
  const int mode = variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3);
  int device = -1;  // on which it has connected
  bool abort_raises = false;
  bool is_aborted() const { return communicator_->aborted; }

 private:
  struct Transfer { at::Tensor data; std::string name; bool sends; };
  struct Watched { Event end; Clock::time_point deadline; c10::intrusive_ptr<Future> result; Entry* entry; };

  void connect(int on) {
    if (device >= 0) return;
    if (getRank() == 0) {
      auto folder = c10::str(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "/toyXXXXXX");
      store_->set(prefix_ + "id", std::string(mkdtemp(folder.data())) + "/");
    }
    communicator_->folder = store_->get_to_str(prefix_ + "id");
    communicator_->put(c10::str("here", getRank()));
    for (int rank = 0; rank < getSize(); ++rank) meet(c10::str("here", rank));
    device = on;
  }
  void meet(const std::string& name) {
    idle([&] { return !connect_hangs && communicator_->has(name); });
  }

  WorkPtr reduce_all(const std::string& name, const at::Tensor& tensor, bool maximum, bool async) {
    return collective(name, tensor, {tensor}, async, [out = raw(tensor), maximum](Tensors& all) {
      out.copy_(all[0]);
      for (size_t rank = 1; rank < all.size(); ++rank) out.copy_(maximum ? out.maximum(all[rank]) : out.add(all[rank]));
    });
  }

  WorkPtr collective(const std::string& name, const at::Tensor& input, Tensors outputs, bool async,
                     std::function<void(Tensors&)> combine) {
    connect(input.device().index());
    TORCH_CHECK(kind != "new" || input.device().index() == device, "the tensor is on another device");
    // Calls of different names or sizes never meet.
    const auto stem = c10::str(collectives_ += !capturing, name, input.nbytes(), "from");
    auto kernel = [=, in = raw(input), comm = communicator_, me = getRank(), size = getSize()] {
      Tensors all;
      comm->put(c10::str(stem, me), in.contiguous());
      for (int rank = 0; rank < size; ++rank)
        comm->get(c10::str(stem, rank), all.emplace_back(in.new_empty(in.sizes())));
      combine(all);
    };
    Event(stream_).block(async ? stream_ : current_stream);
    auto work = launch(name, false, async ? stream_ : current_stream, std::move(outputs), kernel);
    if (async) return work;
    Event().block(stream_);
    if (work->blocks) Event().synchronize();
    return kind == "old" || kind == "any" ? nullptr : work;
  }

  WorkPtr transfer(const at::Tensor& tensor, int from, int to) {
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    const bool sends = from == getRank();
    const int peer = sends ? to : from;
    Transfer made{raw(tensor), c10::str(++transfers_[{from, to}], "from", from, "to", to), sends};
    if (batch_) {
      record(sends ? "send" : "recv", true);
      batch_->push_back(made);
      return nullptr;
    }
    connect(tensor.device().index());
    if (!pairs_.count(peer) && connects_pairs) {
      communicator_->put(c10::str("pair", getRank(), "-", peer));
      meet(c10::str("pair", peer, "-", getRank()));
    }
    if (!pairs_.count(peer)) pairs_[peer] = new_stream();
    return launch(sends ? "send" : "recv", true, pairs_[peer], {tensor}, moving({made}));
  }

  std::function<void()> moving(const std::vector<Transfer>& transfers) {
    return [transfers, comm = communicator_] {
      for (auto& each : transfers) each.sends ? comm->put(each.name, each.data) : comm->put(each.name + "?");
      for (auto& each : transfers) each.sends ? comm->get(each.name + "?") : comm->get(each.name, each.data);
    };
  }

  c10::intrusive_ptr<ToyWork> launch(const std::string& name, bool is_p2p, int64_t on, Tensors outputs,
                                     std::function<void()> kernel) {
    TORCH_CHECK_WITH(DistBackendError, kind == "any" || !communicator_->aborted, "NCCL communicator was aborted");
    auto result = kind == "any" ? nullptr : c10::make_intrusive<Future>(c10::IntType::get());
    if (capturing) {
      captured_ = true;
    } else {
      Event().block(on);
      stream(on).enqueue(std::move(kernel));
      Entry* entry = record(name, is_p2p);
      std::lock_guard<std::mutex> lock(mutex_);
      const bool retires = name.find("coalesced") == std::string::npos;
      if (result) watched_.push_back({Event(on), Clock::now() + options->timeout, result, retires ? entry : nullptr});
    }
    auto work = c10::make_intrusive<ToyWork>(Event(on), outputs, name == "all_reduce_barrier", result);
    // As NCCL's, it is complete at once, and makes whoever waits for it wait for the stream.
    const auto before = std::exchange(current_stream, on);
    std::vector<c10::Device> devices;
    if (!outputs.empty()) devices.push_back(outputs[0].device());
    work->future = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices);
    work->future->markCompleted(outputs);
    current_stream = before;
    return work;
  }

  Entry* record(const std::string& name, bool is_p2p) {
    if (!records_) return nullptr;
    std::lock_guard<std::mutex> lock(entries_mutex);
    Entry& entry = entries.emplace_back();
    entry.group = group_, entry.name = "nccl:" + name, entry.thread = c10::getThreadName();
    entry.number = collectives_, entry.is_p2p = is_p2p;
    entry.created = std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
    return &entry;
  }

  void abort_communicator() {
    idle([] { return !abort_hangs; });
    communicator_->aborted = true;
    if (device >= 0) communicator_->put("aborted");
  }

  void watch() {
    for (; !stopping_; usleep(20'000)) {
      std::unique_lock<std::mutex> lock(mutex_);
      auto found = ErrorType::SUCCESS;
      for (auto each = watched_.begin(); each != watched_.end();) {
        if (each->end.reached()) {
          if (each->entry) each->entry->retired = true;
          each->result->markCompleted(0);
          each = watched_.erase(each);
        } else if (Clock::now() > (each++)->deadline) {
          found = ErrorType::TIMEOUT;
        } else if (found == ErrorType::SUCCESS && communicator_->has("aborted")) {
          found = ErrorType::COMM_ERROR;
        }
      }
      lock.unlock();
      if (found == ErrorType::SUCCESS || error_ != ErrorType::SUCCESS) continue;
      error_ = found;
      if (mode == 1 || mode == 2) abort_communicator();
      if (mode == 1 || mode == 3) fputs("The watchdog takes the process down.\n", stderr), ::abort();
    }
  }

  c10::intrusive_ptr<Store> store_;

 public:
  c10::intrusive_ptr<Options> options;

 private:
  std::string group_, prefix_;
  const bool records_ = kind == "old" && variable("TORCH_FR_BUFFER_SIZE", 0) > 0;
  const int64_t stream_ = new_stream();
  std::shared_ptr<Communicator> communicator_ = std::make_shared<Communicator>();
  std::atomic<uint64_t> collectives_{0};
  std::atomic<ErrorType> error_{ErrorType::SUCCESS};
  std::atomic<bool> stopping_{false}, captured_{false};
  int children_ = 0;
  std::map<std::pair<int, int>, int> transfers_;
  std::map<int, int64_t> pairs_;
  std::optional<std::vector<Transfer>> batch_;
  std::mutex mutex_;
  std::deque<Watched> watched_;
  std::thread watchdog_;
};

struct Captured {  // what a graph holds for as long as it lives
  Captured() { ++live_graphs; }
  ~Captured() { --live_graphs; }
};

PYBIND11_MODULE(toy_native, m) {
  using namespace pybind11::literals;
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  py::class_<Model, Backend, c10::intrusive_ptr<Model>>(m, "Model")
      .def(py::init<std::string, c10::intrusive_ptr<Store>, int, int, std::chrono::milliseconds, std::string>())
      .def("get_error", &Model::getError)
      .def_readonly("options", &Model::options)
      .def("is_aborted", &Model::is_aborted)
      .def_readwrite("abort_raises", &Model::abort_raises)
      .def_readonly("mode", &Model::mode)
      .def_readonly("device", &Model::device);
  py::class_<Captured>(m, "Captured").def(py::init<>());
  m.def("set_abort_hangs", [](bool value) { abort_hangs = value; });
  m.def("set_aborts_wait_for_each_other", [](int count) { aborts_awaited = aborts_begun + count; });
  m.def("set_connect_hangs", [](bool value) { connect_hangs = value; });
  m.def("set_connects_pairs", [](bool value) { connects_pairs = value; });
  m.def("set_capturing", [](bool value) { return capturing = value, capture_spoilt.exchange(false); });
  m.def("is_capturing", [] { return capturing.load(); });
  m.def("is_touched", [] { return touched.load(); });
  m.def("synchronize_holding_the_gil", synchronize_device);
  m.def("compute", [](double seconds) { stream(current_stream).enqueue([=] { usleep(seconds * 1e6); }); });
  m.def("entries", [](bool only_active) {
    std::vector<Entry*> found;
    {
      std::lock_guard<std::mutex> lock(entries_mutex);
      for (auto& each : entries)
        if (!(only_active && each.retired)) found.push_back(&each);
    }
    py::list list;
    for (auto* each : found)
      list.append(py::dict("process_group"_a = py::make_tuple(each->group, ""), "profiling_name"_a = each->name,
                           "collective_seq_id"_a = each->number, "is_p2p"_a = each->is_p2p,
                           "retired"_a = each->retired.load(), "state"_a = "scheduled",
                           "time_created_ns"_a = each->created, "thread_name"_a = each->thread));
    return list;
  });
}

}  // namespace toy
