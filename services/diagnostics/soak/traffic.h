#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/clock.h"
#include "diagnostics/soak/numbering.h"
#include "diagnostics/soak/pattern.h"
#include "diagnostics/soak/shared_state.h"
#include "tensorferry/endpoint.h"

// The sender and the receiver of one soak process. Each has a thread, which calls Step again and
// again. An Error from Step is an ordinary outcome of the faults, unless it is Corrupt.
namespace tensorferry::diagnostics::soak {

// One of the library's guarantees has been broken.
class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Sender {
 public:
  Sender(Endpoint& endpoint, SharedState& shared, std::size_t rank);

  void Step();
  // Sends a last message on each stream, so that its receiver can tell if any is missing.
  void Pause(std::uint64_t pause);

 private:
  bool OneIn(std::uint64_t n) { return random_() % n == 0; }
  std::size_t OtherRank();
  Target TargetAt(std::size_t rank) const;
  PatternSpec NewPattern();
  static std::vector<TensorRef> MakeTensors(const PatternSpec& pattern);
  void SendNumbered(const std::vector<std::size_t>& ranks, std::size_t stream, TensorList tensors,
                    SendOptions options);

  Endpoint& endpoint_;
  SharedState& shared_;
  std::size_t rank_;
  std::mt19937_64 random_;
  std::array<std::array<std::uint64_t, kStreams>, kMaxProcesses> serials_{};
  std::deque<Delivery> unstaged_;
  std::uint64_t paused_for_ = 0;
};

class Receiver {
 public:
  Receiver(Endpoint& endpoint, SharedState& shared, std::size_t rank);

  void Step(bool paused);

 private:
  struct Held {
    Message message;
    base::Time until;
  };

  void Verify(const Message& message, const char* when);
  void Take(const Message& message);

  Endpoint& endpoint_;
  ProcessState& state_;
  std::mt19937_64 random_;
  std::deque<Held> held_;
  std::uint64_t held_bytes_ = 0;
  StreamChecker checker_;
};

}  // namespace tensorferry::diagnostics::soak
