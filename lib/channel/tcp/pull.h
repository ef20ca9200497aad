#pragma once

#include "channel/fetch_queue.h"
#include "channel/tcp/stream.h"

namespace tensorferry::channel::tcp {

// Fetches the queue's pieces over `stream`, until that throws or the queue is paused.
void Pull(FetchQueue& queue, Stream& stream);

}  // namespace tensorferry::channel::tcp
