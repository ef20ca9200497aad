#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "base/clock.h"
#include "io/fd.h"

struct ssl_st;

namespace tensorferry::channel::tcp {

// What lets the two ends of a link know each other. The receiver makes them afresh for each link,
// and they reach the sender over ZeroMQ, which with keys is encrypted.
struct Secrets {
  using Token = std::array<std::byte, 16>;

  static Secrets Random();

  Token greeting;  // The first bytes from whoever dials.
  Token answer;    // The first bytes from whoever accepts.
  std::array<unsigned char, 32> tls_key;
};

// Call it before the first stream with TLS, on the thread that makes the endpoint.
void PrepareTls();

// One TCP connection, plain or with TLS 1.3. Its calls block, and throw PeerLost with the cause.
// One thread uses it, and any other may call Shutdown.
class Stream {
 public:
  // Takes a socket that is connected or connecting. If it was accepted, its greeting has been read.
  Stream(io::Fd socket, bool dialled);
  ~Stream();

  // `secrets` must outlive it. From here on, a call fails once it has moved no byte for `timeout`.
  void Handshake(const Secrets& secrets, bool tls, Duration timeout);
  // For the end that waits to be asked: it now fails only when the other takes no byte for several
  // times that long. The other end, which sees the whole link, notices trouble first.
  void TimeOutOnlyWrites();
  // From here on, a call outlasts its timeout for as long as `is_starved` says so.
  void WaitWhile(std::function<bool()> is_starved) { is_starved_ = std::move(is_starved); }
  // Any thread may ask.
  bool HasReceivedWithin(Duration time) const;

  // Fills `bytes`. `done` counts those that have come, also when it throws.
  void Read(std::span<std::byte> bytes, std::uint64_t& done);
  void Read(std::span<std::byte> bytes);
  // With `more`, the bytes may wait for the next write.
  void Write(std::span<const std::byte> bytes, bool more = false);

  // Makes the present call fail, and every later one.
  void Shutdown();
  bool is_shut_down() const { return is_shut_down_; }

 private:
  void StartTls(const Secrets& secrets, bool is_client);
  void NewTls(const Secrets& secrets, bool is_client);
  std::size_t StepOf(std::size_t size);
  void SetTimeout(Duration timeout);
  // Each repeats `call` while it is only interrupted.
  template <typename Call>
  std::size_t Plain(const Call& call) const;
  template <typename Call>
  void Tls(const Call& call) const;
  bool MayRetry(int error) const;
  [[noreturn]] void Fail(int error) const;

  io::Fd socket_;
  const bool dialled_;
  std::atomic<bool> is_shut_down_{false};
  Duration timeout_{0};
  std::function<bool()> is_starved_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  std::uint64_t written_with_key_ = 0;
  std::size_t moved_since_yield_ = 0;
};

}  // namespace tensorferry::channel::tcp
