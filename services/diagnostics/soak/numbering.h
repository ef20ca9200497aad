#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "diagnostics/soak/shared_state.h"

// Every send that did not throw has a serial for each of its receivers.
// They travel in the message's key, which a gap names too. So a receiver can tell exactly which
// send each message or error stands for, and that none is missing.
namespace tensorferry::diagnostics::soak {

struct Numbering {
  std::size_t rank = 0;       // The sender's.
  std::uint64_t started = 0;  // As in ProcessState. It tells the processes of one rank apart.
  std::size_t stream = 0;
  std::map<std::size_t, std::uint64_t> serials;  // By the receiver's rank, each from 1.

  std::string Key() const;
  // From a key, or from an error that quotes one.
  static std::optional<Numbering> FindIn(std::string_view text);
};

// The request that a stream's messages share.
inline std::string StreamName(std::size_t stream) { return "stream-" + std::to_string(stream); }

// What one receiver has seen of each stream.
class StreamChecker {
 public:
  StreamChecker(SharedState& shared, std::size_t rank) : shared_(shared), rank_(rank) {}

  // Notes a message, or the gap in its place. Throws Violation unless it is the next of its stream.
  void Note(const Numbering& numbering);

 private:
  SharedState& shared_;
  std::size_t rank_;
  // By the sender's start time and the stream. A dead sender's messages can come after its
  // successor's.
  std::map<std::pair<std::uint64_t, std::size_t>, std::uint64_t> last_;
};

}  // namespace tensorferry::diagnostics::soak
