#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/clock.h"
#include "cli/system.h"
#include "cli/worker.h"
#include "soak/board.h"

namespace tensorferry::soak {

// The players' processes, as the supervisor sees them. Whatever shows a broken promise throws
// Violation.
class Table {
 public:
  struct Footprint {
    std::uint64_t resident_bytes = 0;
    std::uint64_t descriptors = 0;
  };

  Table(Config config, std::size_t players, std::uint64_t max_bytes);
  ~Table();

  const Board& board() const { return board_; }
  std::uint64_t kills() const { return kills_; }
  std::uint64_t stops() const { return stops_; }

  // Kills and restarts a player, or stops one for a while. The first is never killed, so that
  // what it leaks adds up.
  void Strike();
  // Stops the first player for twice peer_timeout.
  void StopFirstPlayer();
  bool IsFirstPlayerStopped() const { return players_[0].resume_at != base::kNever; }
  // Resumes stopped players that are due, and looks for crashes and hangs. Call it often.
  void Watch();

  // Stops the traffic. IsAtRest is true once every send is accounted for and every slot and table
  // entry has gone, and throws if
  // that takes too long.
  void BeginRest();
  bool IsAtRest() const;
  void EndRest() { board_.rest = 0; }
  Footprint FirstPlayersFootprint() const;

  // Lets the players close.
  void Finish();

 private:
  struct Pulse {
    std::uint64_t turns = 0;
    base::Time seen;
  };
  struct Player {
    std::unique_ptr<cli::Worker> process;
    base::Time resume_at = base::kNever;
    Pulse sender;
    Pulse receiver;
  };

  void Start(std::size_t seat);
  std::string MissingAt(std::size_t seat) const;

  const Config config_;
  const io::Fd board_file_;
  const cli::Mapping mapping_;
  Board& board_;
  std::vector<Player> players_;
  std::mt19937_64 random_;
  std::uint64_t kills_ = 0;
  std::uint64_t stops_ = 0;
  std::uint64_t rests_ = 0;
  base::Time rest_began_;
};

}  // namespace tensorferry::soak
