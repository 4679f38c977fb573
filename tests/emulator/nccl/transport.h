// Moves a kernel's messages through the rings, and decides what ends the kernel's wait.
#pragma once

#include <vector>

#include "nccl/communicator.h"

namespace emulator {

// Sends and receives of one channel that proceed side by side.
//
// A send is complete once its bytes are in the ring. So, as in NCCL, a small send, the root of a
// small broadcast and the leaves of a small reduce do not wait for their peers
// (device/prims_simple.h, waitPeer).
class Exchange {
 public:
  // Messages match only if their tags and sizes do. The manual says that a mismatch is undefined,
  // and may hang, crash or corrupt data (Collective Operations). Here it hangs.
  Exchange(Communicator& communicator, Channel channel, int tag)
      : communicator_(communicator), channel_(channel), tag_(tag) {}

  void send(int peer, const void* data, size_t bytes);
  void receive(int peer, void* data, size_t bytes);

  // Returns true once everything has moved, or false if an abort has ended the wait.
  bool run();

 private:
  struct Label {
    bool operator==(const Label&) const = default;
    uint64_t tag;
    uint64_t bytes;
  };

  struct Message {
    bool is_done() const { return moved == sizeof(Label) + bytes && label == Label{tag, bytes}; }

    bool is_outgoing;
    int peer;
    char* data;
    uint64_t tag;
    uint64_t bytes;
    Label label;       // It goes through the ring before the data.
    size_t moved = 0;  // This counts the label too.
  };

  void advance(Message& message);
  bool advance_all();
  bool peer_has_abandoned(uint64_t collective) const;
  void notice_lost_peers();
  void abandon(uint64_t collective);

  Communicator& communicator_;
  const Channel channel_;
  const uint64_t tag_;
  std::vector<Message> messages_;
};

}  // namespace emulator
