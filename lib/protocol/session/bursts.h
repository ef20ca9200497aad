#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/clock.h"

namespace tensorferry::protocol {

class Outbox;

// Decides which messages wait to share a frame. A lone message never does, nor do the first few of
// a burst. The rest leave when their frame is full or old, or as soon as any caller waits.
class Bursts {
 public:
  // One outbox's part.
  struct Burst {
    base::Time last_message;
    std::uint64_t waits_before = 0;
    int length = 0;
    int vain_holds = 0;  // Of late, those that no second message joined.
    base::Time last_vain_hold;
    base::Time held_since;
    std::size_t held_messages = 0;
    std::size_t held_bytes = 0;
  };

  // Whether the outbox may keep back a message that can join a batch.
  bool Hold(Outbox& outbox, Burst& burst, std::size_t bytes, base::Time now);
  // It is sending what it has held, or is being destroyed.
  void Release(const Outbox& outbox, Burst& burst) {
    if (burst.held_messages != 0) Remove(outbox, burst);
  }

  // A caller is about to wait, which ends every burst.
  void End() {
    ++waits_;
    if (!holding_.empty()) FlushAll();
  }
  void FlushDue(base::Time now);
  base::Time next_due() const { return holding_.empty() ? base::kNever : holding_.front().due; }

 private:
  struct Holder {
    Outbox* outbox = nullptr;
    Burst* burst = nullptr;
    base::Time due;
  };

  void FlushAll();
  void Remove(const Outbox& outbox, Burst& burst);

  std::vector<Holder> holding_;  // Oldest first.
  std::uint64_t waits_ = 0;
};

}  // namespace tensorferry::protocol
