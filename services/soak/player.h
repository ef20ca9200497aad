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
#include "soak/board.h"
#include "soak/cargo.h"
#include "soak/numbering.h"
#include "tensorferry/endpoint.h"

// The two halves of a soak's worker process. Each has a thread, which calls Turn again and again.
// An Error from Turn is an ordinary outcome of the faults, unless it is Corrupt.
namespace tensorferry::soak {

// A promise has been broken.
class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Sender {
 public:
  Sender(Endpoint& endpoint, Board& board, std::size_t seat);

  void Turn();
  // Sends a last message of each stream, behind which nothing may be missing.
  void Rest(std::uint64_t rest);

 private:
  bool OneIn(std::uint64_t n) { return random_() % n == 0; }
  std::size_t OtherSeat();
  Target TargetAt(std::size_t seat) const;
  Label NewLabel();
  static std::vector<TensorRef> Load(const Label& label);
  void SendNumbered(const std::vector<std::size_t>& seats, std::size_t stream, TensorList tensors,
                    SendOptions options);

  Endpoint& endpoint_;
  Board& board_;
  std::size_t seat_;
  std::mt19937_64 random_;
  std::array<std::array<std::uint64_t, kStreams>, kMaxPlayers> serials_{};
  std::deque<Delivery> unstaged_;
  std::uint64_t rested_for_ = 0;
};

class Receiver {
 public:
  Receiver(Endpoint& endpoint, Board& board, std::size_t seat);

  void Turn(bool resting);

 private:
  struct Held {
    Message message;
    base::Time until;
  };

  void Verify(const Message& message, const char* when);
  void Take(const Message& message);

  Endpoint& endpoint_;
  Seat& seat_;
  std::mt19937_64 random_;
  std::deque<Held> held_;
  std::uint64_t held_bytes_ = 0;
  StreamChecker checker_;
};

}  // namespace tensorferry::soak
