// The memory that the ranks of one communicator share: a seat for each rank, and ring buffers for
// each ordered pair. A new file holds zeros, which is the initial state of everything in it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "common/support.h"

namespace emulator {

constexpr int kMaxRanks = 64;

// A rank's threads sleep on its doorbell, and whoever changes what they wait for rings it.
class Doorbell {
 public:
  void ring();
  uint32_t rings() const { return rings_; }

  // Returns once the count of rings differs from `seen`, or after the timeout.
  void sleep(uint32_t seen, std::optional<std::chrono::milliseconds> timeout);

 private:
  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> sleepers_;
};

// A queue of bytes with one writer and one reader. Each call returns how many bytes it has moved.
class Ring {
 public:
  size_t write(const char* data, size_t bytes);
  size_t read(char* data, size_t bytes);

 private:
  static constexpr size_t kCapacity = 256 << 10;

  std::atomic<uint64_t> written_;
  std::atomic<uint64_t> read_;
  char data_[kCapacity];
};

// As in NCCL, collectives and transfers have separate connections (enqueue.cc, p2pTaskAppend).
enum Channel { kCollectives, kTransfers, kChannelCount };

struct SplitChoice {
  int color;
  int key;
};

// What one rank tells the others. Only that rank writes to it, apart from the doorbell.
struct Seat {
  bool is_taken() const { return pid != 0; }

  // Says whether the rank has freed its communicator or has died.
  bool is_gone() const;

  Doorbell doorbell;
  uint64_t host;
  int gpu;
  std::atomic<int> pid;  // This is set last, as the rank takes its seat.

  // These have a bit for each algorithm, or each peer, that the rank has begun to connect.
  std::atomic<uint64_t> algorithms;
  std::atomic<uint64_t> sends_to;
  std::atomic<uint64_t> receives_from;

  // A rank can be one split ahead of another, so the last two choices are kept.
  SplitChoice split_choices[2];
  std::atomic<int> splits;

  // The numbers of the first and the last collective that an abort has cut short, or 0.
  std::atomic<uint64_t> first_abandoned;
  std::atomic<uint64_t> last_abandoned;

  std::atomic<bool> has_hung_up;
  std::atomic<bool> has_freed;
};

// A mapping of the communicator's file, in EMULATOR_FOLDER. The last rank to map the file removes
// it. If some rank never comes, it goes with the folder.
class Segment {
 public:
  // Throws std::system_error if the file cannot be mapped.
  Segment(const std::string& path, int size);
  Segment(const Segment&) = delete;
  ~Segment();

  Seat& seat(int rank) const;
  Ring& ring(Channel channel, int from, int to) const;

 private:
  struct Header;

  const int size_;
  const size_t bytes_;
  Header* header_;
};

}  // namespace emulator
