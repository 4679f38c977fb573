#include "nccl/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <fstream>
#include <system_error>

namespace emulator {

void Doorbell::ring() {
  ++rings_;
  if (sleepers_ > 0) syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(uint32_t seen, std::optional<std::chrono::milliseconds> timeout) {
  const long milliseconds = timeout ? timeout->count() : 0;
  const timespec limit{milliseconds / 1000, milliseconds % 1000 * 1000000};
  ++sleepers_;
  syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, timeout ? &limit : nullptr, nullptr, 0);
  --sleepers_;
}

size_t Ring::write(const char* data, size_t bytes) {
  const size_t offset = written_ % kCapacity;
  const size_t room = kCapacity - (written_ - read_);
  const size_t moved = std::min({bytes, room, kCapacity - offset});
  memcpy(data_ + offset, data, moved);
  written_ += moved;
  return moved;
}

size_t Ring::read(char* data, size_t bytes) {
  const size_t offset = read_ % kCapacity;
  const size_t available = written_ - read_;
  const size_t moved = std::min({bytes, available, kCapacity - offset});
  memcpy(data, data_ + offset, moved);
  read_ += moved;
  return moved;
}

bool Seat::is_gone() const {
  if (has_freed) return true;
  if (!is_taken()) return false;
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  // The state of the process follows its name, which is in parentheses.
  const size_t end_of_name = status.rfind(')');
  return end_of_name == std::string::npos || status[end_of_name + 2] == 'Z';
}

// The rings follow this in the file.
struct Segment::Header {
  std::atomic<int> mappings;
  Seat seats[kMaxRanks];
};

Segment::Segment(const std::string& path, int size)
    : size_(size), bytes_(sizeof(Header) + sizeof(Ring) * kChannelCount * size * size) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* start = MAP_FAILED;
  if (file >= 0 && ftruncate(file, bytes_) == 0) {
    start = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  const int error = errno;
  if (file >= 0) close(file);
  if (start == MAP_FAILED) throw std::system_error(error, std::generic_category(), path);
  // Reading ahead would fill memory with the zeros of rings that are never used.
  madvise(start, bytes_, MADV_RANDOM);
  header_ = static_cast<Header*>(start);
  if (++header_->mappings == size) unlink(path.c_str());
}

Segment::~Segment() {
  munmap(header_, bytes_);
}

Seat& Segment::seat(int rank) const {
  return header_->seats[rank];
}

Ring& Segment::ring(Channel channel, int from, int to) const {
  Ring* rings = reinterpret_cast<Ring*>(header_ + 1);
  return rings[(channel * size_ + from) * size_ + to];
}

}  // namespace emulator
