#include "channel/tcp/stream.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/random.h"
#include "base/text.h"
#include "base/yield.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::tcp {
namespace {

constexpr Duration kConnectTimeout = std::chrono::seconds(2);

// A TLS record holds 16 KiB. With these buffers, one system call moves sixteen.
constexpr int kTlsBufferBytes = 256 * kKiB;
// AES-GCM is safe for about 360 GiB with one key (RFC 8446, 5.5), and OpenSSL does not count them.
constexpr std::uint64_t kBytesPerTlsKey = 64 * kGiB;
constexpr std::string_view kTlsIdentity = "tensorferry";

// Each keeps a core for about 0.1 ms.
constexpr std::size_t kPlainBytesBetweenYields = 256 * kKiB;
constexpr std::size_t kTlsBytesBetweenYields = 64 * kKiB;

int Milliseconds(Duration duration) {
  return static_cast<int>(std::min<std::int64_t>(
      std::chrono::ceil<std::chrono::milliseconds>(duration).count(), INT_MAX));
}

void RequireTls(bool succeeded) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw PeerLost(fmt::format("TLS failed: {}", reason != nullptr ? reason : "for no known reason"));
}

unsigned GiveTlsKey(SSL* tls, unsigned char* key, unsigned room) {
  const auto& own = static_cast<const Secrets*>(SSL_get_app_data(tls))->tls_key;
  if (room < own.size()) return 0;
  std::ranges::copy(own, key);
  return own.size();
}

// The only credential is the link's pre-shared key: there are no certificates, and none is trusted.
struct TlsContext {
  TlsContext() {
    context.reset(SSL_CTX_new(TLS_method()));
    SSL_CTX* const made = context.get();
    RequireTls(made != nullptr && SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
               SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") == 1);
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_options(made, SSL_OP_IGNORE_UNEXPECTED_EOF);  // Every read knows its size.
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_default_read_buffer_len(made, kTlsBufferBytes);
    SSL_CTX_set_psk_client_callback(made, [](SSL* tls, const char*, char* identity, unsigned,
                                             unsigned char* key, unsigned room) {
      identity[kTlsIdentity.copy(identity, kTlsIdentity.size())] = '\0';
      return GiveTlsKey(tls, key, room);
    });
    SSL_CTX_set_psk_server_callback(made, [](SSL* tls, const char*, unsigned char* key,
                                             unsigned room) { return GiveTlsKey(tls, key, room); });
  }

  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context{nullptr, &SSL_CTX_free};
};

}  // namespace

// OpenSSL's clean-up at exit would pull it from under a stream that is still open. If the program
// has already asked for that, it at least runs after the destructor of a static endpoint.
void PrepareTls() { OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr); }

Secrets Secrets::Random() {
  std::array<std::uint64_t, sizeof(Secrets) / sizeof(std::uint64_t)> words{};
  std::ranges::generate(words, base::RandomId);
  return std::bit_cast<Secrets>(words);
}

Stream::Stream(io::Fd socket, bool dialled)
    : socket_(std::move(socket)), dialled_(dialled), tls_(nullptr, &SSL_free) {
  const int on = 1;
  ::fcntl(socket_.get(), F_SETFL, 0);  // Blocking.
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Stream::~Stream() = default;

void Stream::SetTimeout(Duration timeout) {
  timeout_ = timeout;
  const auto micros = std::chrono::ceil<std::chrono::microseconds>(timeout).count();
  const timeval value{.tv_sec = micros / 1'000'000, .tv_usec = micros % 1'000'000};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    ::setsockopt(socket_.get(), SOL_SOCKET, option, &value, sizeof value);
}

void Stream::TimeOutOnlyWrites() {
  // Unlike a timeout on `send`, this counts acknowledgements, so a slow link does not trip it.
  const int millis = Milliseconds(std::min<Duration>(timeout_, std::chrono::hours(24)) * 8);
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &millis, sizeof millis);
  SetTimeout(Duration::zero());
}

bool Stream::HasReceivedWithin(Duration time) const {
  tcp_info info{};
  socklen_t size = sizeof info;
  return ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         std::chrono::milliseconds(info.tcpi_last_data_recv) < time;
}

bool Stream::MayRetry(int error) const {
  return error == EINTR || (error == EAGAIN && is_starved_ && is_starved_());
}

void Stream::Shutdown() {
  ::shutdown(socket_.get(), SHUT_RDWR);
  is_shut_down_ = true;
}

void Stream::Fail(int error) const {
  if (error == 0) throw PeerLost("the other end closed the connection");
  if (error != EAGAIN) throw PeerLost(base::FormatErrno(error));
  throw PeerLost(fmt::format("there was no answer for {}", base::FormatDuration(timeout_)));
}

// A socket with a timeout is interrupted whenever the process is stopped and continued.
template <typename Call>
std::size_t Stream::Plain(const Call& call) const {
  while (true) {
    const ssize_t size = call();
    if (size > 0) return size;
    if (const int error = size == 0 ? 0 : errno; !MayRetry(error)) Fail(error);
  }
}

template <typename Call>
void Stream::Tls(const Call& call) const {
  while (true) {
    errno = 0;
    const int result = call();
    if (result > 0) return;
    const int error = errno;
    RequireTls(SSL_get_error(tls_.get(), result) != SSL_ERROR_SSL);
    if (!MayRetry(error)) Fail(error);
  }
}

void Stream::Handshake(const Secrets& secrets, bool tls, Duration timeout) {
  if (dialled_) {
    SetTimeout(kConnectTimeout);  // The first write waits for the connection.
    Write(secrets.greeting);
  }
  SetTimeout(timeout);
  if (dialled_) {
    Secrets::Token answer;
    Read(answer);
    if (answer != secrets.answer) throw PeerLost("something else answers there");
  } else {
    Write(secrets.answer);
  }
  if (tls) StartTls(secrets, dialled_);
}

void Stream::NewTls(const Secrets& secrets, bool is_client) {
  const base::ForkGuard guard;
  tls_.reset(SSL_new(base::PerProcess<TlsContext>().context.get()));
  RequireTls(tls_ != nullptr);
  SSL* const tls = tls_.get();
  SSL_set_app_data(tls, const_cast<Secrets*>(&secrets));
  SSL_set0_rbio(tls, BIO_new_socket(socket_.get(), BIO_NOCLOSE));
  SSL_set0_wbio(tls, BIO_new(BIO_f_buffer()));
  BIO* const buffer = SSL_get_wbio(tls);
  RequireTls(SSL_get_rbio(tls) != nullptr && buffer != nullptr);
  BIO_push(buffer, BIO_new_socket(socket_.get(), BIO_NOCLOSE));
  RequireTls(BIO_next(buffer) != nullptr &&
             BIO_set_write_buffer_size(buffer, kTlsBufferBytes) == 1);
  if (is_client) SSL_set_verify(tls, SSL_VERIFY_PEER, nullptr);
}

// A handshake takes OpenSSL's global locks, which a forked child would find held for good. So its
// steps keep fork waiting, and must not block.
void Stream::StartTls(const Secrets& secrets, bool is_client) {
  NewTls(secrets, is_client);
  SSL* const tls = tls_.get();
  ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  while (true) {
    pollfd wanted{.fd = socket_.get()};
    {
      const base::ForkGuard guard;
      errno = 0;
      const int result = is_client ? SSL_connect(tls) : SSL_accept(tls);
      if (result > 0) break;
      const int error = errno;
      const int kind = SSL_get_error(tls, result);
      RequireTls(kind != SSL_ERROR_SSL);
      if (kind != SSL_ERROR_WANT_READ && kind != SSL_ERROR_WANT_WRITE) Fail(error);
      wanted.events = kind == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    }
    if (::poll(&wanted, 1, Milliseconds(timeout_)) == 0) Fail(EAGAIN);
  }
  ::fcntl(socket_.get(), F_SETFL, 0);
  if (SSL_session_reused(tls) != 1) throw PeerLost("the other end does not have the link's key");
}

// How much of `size` the next call may move.
std::size_t Stream::StepOf(std::size_t size) {
  const std::size_t most = tls_ ? kTlsBytesBetweenYields : kPlainBytesBetweenYields;
  if (moved_since_yield_ >= most) {
    moved_since_yield_ = 0;
    base::YieldToSmallMessages();
  }
  return size > most && base::HasSmallMessages() ? most : size;
}

void Stream::Read(std::span<std::byte> bytes, std::uint64_t& done) {
  while (done < bytes.size()) {
    const std::span rest = bytes.subspan(done, StepOf(bytes.size() - done));
    std::size_t size = 0;
    if (tls_) {
      Tls([&] { return SSL_read_ex(tls_.get(), rest.data(), rest.size(), &size); });
    } else {
      size = Plain([&] { return ::recv(socket_.get(), rest.data(), rest.size(), MSG_WAITALL); });
    }
    done += size;
    moved_since_yield_ += size;
  }
}

void Stream::Read(std::span<std::byte> bytes) {
  std::uint64_t done = 0;
  Read(bytes, done);
}

void Stream::Write(std::span<const std::byte> bytes, bool more) {
  written_with_key_ += bytes.size();
  if (tls_ && written_with_key_ > kBytesPerTlsKey) {
    written_with_key_ = bytes.size();
    RequireTls(SSL_key_update(tls_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1);
  }
  const int flags = MSG_NOSIGNAL | (more ? MSG_MORE : 0);
  while (!bytes.empty()) {
    const std::span step = bytes.first(StepOf(bytes.size()));
    std::size_t size = 0;
    if (tls_) {
      Tls([&] { return SSL_write_ex(tls_.get(), step.data(), step.size(), &size); });
    } else {
      size = Plain([&] { return ::send(socket_.get(), step.data(), step.size(), flags); });
    }
    bytes = bytes.subspan(size);
    moved_since_yield_ += size;
  }
  if (tls_ && !more) Tls([&] { return static_cast<int>(BIO_flush(SSL_get_wbio(tls_.get()))); });
}

}  // namespace tensorferry::channel::tcp
