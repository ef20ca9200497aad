#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/clock.h"
#include "soak/board.h"
#include "soak/cargo.h"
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
  void Rest();

 private:
  bool OneIn(std::uint64_t n) { return random_() % n == 0; }
  std::size_t OtherSeat();
  Target TargetAt(std::size_t seat) const;
  Label NewLabel();
  std::vector<TensorRef> Load(const Label& label);

  Endpoint& endpoint_;
  Board& board_;
  std::size_t seat_;
  std::mt19937_64 random_;
  std::vector<std::uint64_t> source_;
  std::map<std::size_t, std::uint64_t> serials_;
};

class Receiver {
 public:
  Receiver(Endpoint& endpoint, Seat& seat);

  void Turn(bool resting);

 private:
  struct Held {
    Message message;
    base::Time until;
  };
  struct Stream {
    std::uint64_t instance = 0;
    std::uint64_t serial = 0;
  };

  void Verify(const Message& message, const char* when);
  void CheckOrder(const Peer& sender, std::uint64_t serial);
  void Take(const Message& message);

  Endpoint& endpoint_;
  Seat& seat_;
  std::mt19937_64 random_;
  std::deque<Held> held_;
  std::uint64_t held_bytes_ = 0;
  std::map<std::string, Stream> streams_;
  std::uint64_t unclaimed_gaps_ = 0;
};

}  // namespace tensorferry::soak
