#pragma once

#include <cuda.h>

#include <cstdint>

// What the stand-in exports beside cuGetProcAddress, for tests to find with dlsym.
extern "C" {

// After `skip` more calls of `entry`, the next `times` return `result` and do nothing.
[[gnu::visibility("default")]] void StandInFail(const char* entry, CUresult result, int skip,
                                                int times);

// Holds up calls of an entry, as a slow driver would, or lets them go on. "side streams" holds the
// work of streams with a priority, which are the library's, and "kernels" holds those that have
// been launched.
[[gnu::visibility("default")]] void StandInHold(const char* what, bool held);

// Undoes every StandInFail and StandInHold.
[[gnu::visibility("default")]] void StandInStopFailing();

// Ends a device's context, as a kernel's bad access does: what is queued never runs.
[[gnu::visibility("default")]] void StandInBreak(int ordinal);

// The calls of an entry so far, or "events", "registered bytes" or mapped "shared bytes" alive, or
// "spins": the waits in which a real driver would have kept a core busy. "held" is the calls that
// are held now, and "range NAME" the NVTX ranges of that name that have ended.
[[gnu::visibility("default")]] std::int64_t StandInCount(const char* what);
}
