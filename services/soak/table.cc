#include "soak/table.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "base/random.h"
#include "base/text.h"
#include "soak/player.h"

namespace tensorferry::soak {
namespace {

// No call of a player's waits for more than a few seconds.
constexpr Duration kHang = std::chrono::seconds(90);

io::Fd NewBoardFile() {
  io::Fd file = io::Fd::Open([] { return ::memfd_create("soak", MFD_CLOEXEC); });
  cli::Require(file && ::ftruncate(file.get(), sizeof(Board)) == 0, "make shared memory");
  return file;
}

}  // namespace

Table::Table(Config config, std::size_t players, std::uint64_t max_bytes)
    : config_(std::move(config)),
      board_file_(NewBoardFile()),
      mapping_(board_file_, sizeof(Board), PROT_READ | PROT_WRITE, "shared memory"),
      board_(*reinterpret_cast<Board*>(mapping_.bytes().data())),
      players_(players),
      random_(base::RandomId()) {
  board_.players = players;
  board_.max_bytes = max_bytes;
  for (std::size_t seat = 0; seat < players; ++seat) Start(seat);
}

Table::~Table() {
  for (const Player& player : players_) {
    if (player.process) player.process->Signal(SIGKILL);
  }
}

void Table::Start(std::size_t seat) {
  Config config = config_;
  if (seat + 1 == players_.size()) {  // The last stands for another node.
    config.paths = {Path::kInline};
    config.listen = "tcp://127.0.0.1:0";
  }
  if (seat % 2 == 1) config.on_full = OnFull::kWait;
  if (seat % 4 == 1) config.checksum = true;
  if (seat % 4 == 2) config.inbox_max = std::min(config.inbox_max, kMiB);
  const base::Time now = base::Clock::now();
  for (auto& marks : board_.seats[seat].seen) {
    for (Mark& mark : marks) mark.Set(0, 0);
  }
  const std::string board = fmt::format("/proc/{}/fd/{}", ::getpid(), board_file_.get());
  players_[seat] = {.process = std::make_unique<cli::Worker>(
                        kPlayerCommand, config, std::vector{board, std::to_string(seat)}),
                    .sender = {.seen = now},
                    .receiver = {.seen = now}};
}

void Table::Strike() {
  if (random_() % 3 != 0) {
    const std::size_t seat = 1 + random_() % (players_.size() - 1);
    Watch();  // A kill must not hide a crash.
    players_[seat].process->Signal(SIGKILL);
    players_[seat].process.reset();
    Start(seat);
    ++kills_;
    return;
  }
  // Half of the stops last longer than peer_timeout.
  Player& player = players_[random_() % players_.size()];
  player.process->Signal(SIGSTOP);
  player.resume_at =
      base::Clock::now() + config_.peer_timeout * static_cast<int>(random_() % 200) / 100;
  ++stops_;
}

void Table::StopFirstPlayer() {
  players_[0].process->Signal(SIGSTOP);
  players_[0].resume_at = base::Clock::now() + 2 * config_.peer_timeout;
  ++stops_;
}

void Table::Watch() {
  const base::Time now = base::Clock::now();
  for (std::size_t seat = 0; seat < players_.size(); ++seat) {
    Player& player = players_[seat];
    if (now >= player.resume_at) {
      player.process->Signal(SIGCONT);
      player.resume_at = base::kNever;
    }
    if (player.process->channel().closed()) {
      player.process->Finish();
      throw Violation(PlayerName(seat) + " ended by itself");
    }
    const auto feel = [&](Pulse& pulse, std::uint64_t turns, const char* half) {
      if (turns != pulse.turns || player.resume_at != base::kNever) pulse = {turns, now};
      if (now - pulse.seen < kHang) return;
      throw Violation(fmt::format("the {} of {} has hung for {}", half, PlayerName(seat),
                                  base::FormatDuration(kHang)));
    };
    feel(player.sender, board_.seats[seat].sender_turns, "sender");
    feel(player.receiver, board_.seats[seat].receiver_turns, "receiver");
  }
}

void Table::BeginRest() {
  board_.rest = ++rests_;
  rest_began_ = base::Clock::now();
}

std::string Table::MissingAt(std::size_t seat) const {
  std::string missing;
  const Seat& receiver = board_.seats[seat];
  for (std::size_t from = 0; from < players_.size(); ++from) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      const Mark& sent = board_.seats[from].sent[seat][stream];
      const Mark& seen = receiver.seen[from][stream];
      // All may have gone to the process that had the receiver's seat before.
      const bool whole =
          seen.born == sent.born ? seen.serial == sent.serial : sent.born < receiver.born;
      if (whole) continue;
      missing += fmt::format(" {} has a silent gap before send {} of {} from {};", PlayerName(seat),
                             sent.serial.load(), StreamName(stream), PlayerName(from));
    }
  }
  return missing;
}

bool Table::IsAtRest() const {
  std::string left;
  for (std::size_t seat = 0; seat < players_.size(); ++seat) {
    const Seat& shown = board_.seats[seat];
    if (shown.reported_for != rests_) left += fmt::format(" {} has not stopped;", PlayerName(seat));
    left += MissingAt(seat);
    for (std::size_t i = kFirstMetricAtRest; i < kMetrics.size(); ++i) {
      const double value = shown.metrics[i];
      if (value != 0) left += fmt::format(" {} has {} = {};", PlayerName(seat), kMetrics[i], value);
    }
  }
  if (left.empty() || base::Clock::now() - rest_began_ < kHang) return left.empty();
  left.pop_back();
  throw Violation(fmt::format("a leak or a loss: {} after the traffic stopped,{}",
                              base::FormatDuration(kHang), left));
}

Table::Footprint Table::FirstPlayersFootprint() const {
  return {board_.seats[0].resident_bytes, board_.seats[0].descriptors};
}

void Table::Finish() {
  for (Player& player : players_) player.process->Finish();
}

}  // namespace tensorferry::soak
