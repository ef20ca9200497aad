#pragma once

#include <cstdint>
#include <string>

// Standard error, written without waiting for its reader. What it does not take at once waits in a
// bounded queue, which a thread empties.
namespace tensorferry::base {

// Writes or queues `line`, in order. Drops it if the queue is full.
void WriteToStderr(std::string line);

// Waits for the queue to empty, and gives up once no line has gone out for two seconds. It runs by
// itself at exit and quick_exit.
void FlushStderr();

// How many lines this process has dropped.
std::uint64_t DroppedStderrLines();

}  // namespace tensorferry::base
