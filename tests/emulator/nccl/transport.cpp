#include "nccl/transport.h"

#include <bitset>

namespace emulator {

void Exchange::send(int peer, const void* data, size_t bytes) {
  char* start = const_cast<char*>(static_cast<const char*>(data));
  messages_.push_back({true, peer, start, tag_, bytes, Label{tag_, bytes}});
}

void Exchange::receive(int peer, void* data, size_t bytes) {
  messages_.push_back({false, peer, static_cast<char*>(data), tag_, bytes, Label{}});
}

// A kernel looks at the abort flag only while it waits (device/primitives.h, checkAbort). So one
// that starts after an abort, as a graph's replay may, still runs, and gives up at its first wait.
bool Exchange::run() {
  const Settings& settings = communicator_.settings;
  const uint64_t collective = channel_ == kCollectives ? ++communicator_.collectives_begun : 0;
  const auto poll = settings.peer_loss_is_error ? std::optional(kDeathPoll) : std::nullopt;
  auto next_look = Clock::now() + kDeathPoll;
  bool is_complete = false;

  communicator_.wait_until(
      [&] {
        if (settings.abort_spreads && peer_has_abandoned(collective)) return true;
        is_complete = !communicator_.is_out_of_step[channel_] && advance_all();
        if (is_complete || communicator_.abort_flag) return true;
        if (settings.peer_loss_is_error && Clock::now() >= next_look) {
          notice_lost_peers();
          next_look = Clock::now() + kDeathPoll;
        }
        return false;
      },
      poll);

  if (!is_complete) abandon(collective);
  return is_complete;
}

// Moves as much of the message as its ring allows.
void Exchange::advance(Message& message) {
  const int rank = communicator_.rank;
  Ring& ring = message.is_outgoing ? communicator_.segment.ring(channel_, rank, message.peer)
                                   : communicator_.segment.ring(channel_, message.peer, rank);
  const size_t moved_before = message.moved;
  while (!message.is_done()) {
    char* start;
    size_t bytes;
    if (message.moved < sizeof(Label)) {
      start = reinterpret_cast<char*>(&message.label) + message.moved;
      bytes = sizeof(Label) - message.moved;
    } else if (message.label == Label{message.tag, message.bytes}) {
      start = message.data + (message.moved - sizeof(Label));
      bytes = message.bytes - (message.moved - sizeof(Label));
    } else {
      break;  // The peer has made a different call.
    }
    const size_t moved = message.is_outgoing ? ring.write(start, bytes) : ring.read(start, bytes);
    if (moved == 0) break;
    message.moved += moved;
  }
  if (message.moved != moved_before) communicator_.seat(message.peer).doorbell.ring();
}

// Returns whether all messages are done. Those that share a ring take their turns in order.
bool Exchange::advance_all() {
  std::bitset<kMaxRanks> unfinished_sends;
  std::bitset<kMaxRanks> unfinished_receives;
  for (Message& message : messages_) {
    auto& unfinished = message.is_outgoing ? unfinished_sends : unfinished_receives;
    if (unfinished[message.peer]) continue;
    advance(message);
    unfinished[message.peer] = !message.is_done();
  }
  return unfinished_sends.none() && unfinished_receives.none();
}

bool Exchange::peer_has_abandoned(uint64_t collective) const {
  if (channel_ != kCollectives) return false;
  for (int peer = 0; peer < communicator_.size; ++peer) {
    const Seat& seat = communicator_.seat(peer);
    const bool is_abandoned =
        collective <= seat.last_abandoned && collective >= seat.first_abandoned;
    if (is_abandoned && communicator_.shares_host_with(peer)) return true;
  }
  return false;
}

void Exchange::notice_lost_peers() {
  for (Message& message : messages_) {
    if (message.is_done() || !communicator_.seat(message.peer).is_gone()) continue;
    // The peer may have sent its part just before it went.
    if (!communicator_.is_out_of_step[channel_]) advance_all();
    if (!message.is_done()) {
      communicator_.transport_error = refuse(ncclRemoteError, "Connection closed by remote peer");
    }
  }
  // The caller must look again if that has finished the exchange.
  communicator_.wake();
}

// The rings may now hold parts of messages, so nothing more can be sent or received on them.
void Exchange::abandon(uint64_t collective) {
  communicator_.is_out_of_step[channel_] = true;
  if (channel_ != kCollectives || !communicator_.abort_flag) return;
  Seat& seat = communicator_.own_seat();
  if (seat.first_abandoned == 0) seat.first_abandoned = collective;
  seat.last_abandoned = collective;
  communicator_.wake_all();
}

}  // namespace emulator
