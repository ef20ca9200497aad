#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The wire target's input is a series of records: a WireStep, a length in two bytes with the low
// one first, and that many bytes.
namespace tensorferry::fuzz {

enum class WireStep : std::uint8_t {
  // The bytes are a Frame from the peer.
  kFrame,
  kFrameInTurn,  // Its epochs and its entry's seq are put right, which gets it past the gate.
  // The others are what the endpoint does. The length is their argument.
  kSend,
  kPut,
  kGet,
  kTake,
  kCancel,
  kWait,
  kClose,
  kCount,
};

std::vector<std::string> WireSeeds();

}  // namespace tensorferry::fuzz
