#pragma once

#include "base/clock.h"
#include "protocol/messages.h"

namespace tensorferry::transport {

// ZeroMQ mallocs each chunk that it receives. glibc gives the free top of a heap back to the
// kernel, so most chunks would land on fresh pages, whose faults cost about as much as the
// transfer. While chunks flow, this keeps the one that lies highest in its heap. The memory below
// it is then reused, with no change to the allocator's settings.
class RetainedChunk {
 public:
  // Returns whether Tick is now needed, where it was not before.
  bool Offer(const protocol::Region& chunk, base::Time now);
  // Frees the chunk once no more have come for a while. Returns when it is next needed.
  base::Time Tick(base::Time now);

 private:
  protocol::Region chunk_;
  base::Time last_offer_;
};

}  // namespace tensorferry::transport
