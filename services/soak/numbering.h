#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "soak/board.h"

// Every send that its caller was told had been accepted has a serial for each of its receivers.
// They travel in the message's key, which a gap names too. So a receiver can tell exactly which
// send each message or error stands for, and that none is missing.
namespace tensorferry::soak {

struct Numbering {
  std::size_t seat = 0;    // The sender's.
  std::uint64_t born = 0;  // As in Seat. It tells the processes of one seat apart.
  std::size_t stream = 0;
  std::map<std::size_t, std::uint64_t> serials;  // By the receiver's seat, each from 1.

  std::string Key() const;
  // From a key, or from an error that quotes one.
  static std::optional<Numbering> FindIn(std::string_view text);
};

// The request that a stream's messages share.
inline std::string StreamName(std::size_t stream) { return "stream-" + std::to_string(stream); }

// What one receiver has seen of each stream.
class StreamChecker {
 public:
  StreamChecker(Board& board, std::size_t seat) : board_(board), seat_(seat) {}

  // Notes a message, or the gap in its place. Throws Violation unless it is the next of its stream.
  void Note(const Numbering& numbering);

 private:
  Board& board_;
  std::size_t seat_;
  // By the sender's `born` and the stream. A dead sender's messages can come after its successor's.
  std::map<std::pair<std::uint64_t, std::size_t>, std::uint64_t> last_;
};

}  // namespace tensorferry::soak
