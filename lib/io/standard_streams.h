#pragma once

namespace tensorferry::io {

// Keeps our files and sockets off descriptors 0 to 2 in a process that has closed any of them.
// Otherwise what the process prints would land in a segment or a connection. Reading and writing
// those descriptors still fails, and programs that the process starts still find them closed.
void ReserveStandardStreams();

}  // namespace tensorferry::io
