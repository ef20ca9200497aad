#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "io/fd.h"
#include "io/run_dir.h"
#include "tensorferry/config.h"
#include "transport/address.h"

// Plain sockets, all non-blocking.
namespace tensorferry::transport {

// Binds `file` in run_dir. `type` is SOCK_STREAM or SOCK_SEQPACKET. Throws ConfigError.
io::Fd ListenUnix(const io::RunDir& run_dir, const std::string& file, int type);

// A SOCK_SEQPACKET connection to `file`. On failure it is empty, and errno says why.
io::Fd ConnectUnix(const io::RunDir& run_dir, const std::string& file);

// Whether the other end of a Unix socket belongs to this user.
bool IsOwnUser(const io::Fd& socket);

struct TcpListener {
  io::Fd socket;  // Empty when `listen` is not set.
  Address advertised;
};

// Binds `listen`, refusing anything beyond loopback unless CURVE or `insecure` is set. Throws
// ConfigError.
TcpListener ListenTcp(const Config& config);

// The same for `tcp.listen`. Its advertised host is empty unless that setting names one.
TcpListener ListenForPayloads(const Config& config);

sockaddr_storage BoundAddress(const io::Fd& socket);
// Of an address that has a numeric host and a port.
sockaddr_storage NumericAddress(const Address& address);

// The numeric addresses of `host`, IPv4 first. It may block on DNS, unless `numeric_only`.
std::vector<std::string> Resolve(const std::string& host, bool numeric_only);

}  // namespace tensorferry::transport
