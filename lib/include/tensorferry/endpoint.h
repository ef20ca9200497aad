#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorferry/config.h"
#include "tensorferry/copy.h"
#include "tensorferry/error.h"
#include "tensorferry/export.h"
#include "tensorferry/message.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

namespace internal {
class Engine;
struct DeliveryState;
}  // namespace internal

// A peer to talk to: a name on this node, an address, or a message's sender. A name or address
// means whoever is there now; a sender means that very instance.
class Target {
 public:
  // NOLINTBEGIN(google-explicit-constructor): each is a way to write a target.
  Target(std::string name_or_address) { peer_.address = std::move(name_or_address); }
  Target(const char* name_or_address) { peer_.address = name_or_address; }
  Target(Peer peer) : peer_(std::move(peer)) {}
  // NOLINTEND(google-explicit-constructor)

  // Unless made from a Peer, only `address` is set, to the text given.
  const Peer& peer() const { return peer_; }

 private:
  Peer peer_;
};

// The tensors of one message: a braced list, a vector or a span. It does not own them.
class TensorList : public std::span<const TensorRef> {
 public:
  using std::span<const TensorRef>::span;
  TensorList(std::initializer_list<TensorRef> list) : span(list.begin(), list.size()) {}
};

struct SendOptions {
  std::string request_id = {};
  std::string key = {};
  std::string meta = {};             // Any bytes, up to 16 MiB.
  std::optional<Duration> ttl = {};  // How long it may wait in the inbox. Unset: the `ttl` setting.
  std::optional<Duration> timeout = {};
  // False: return at once. The sources are read until Delivery::staged(), and their owners held.
  bool blocking = true;
};

// Filters that are unset match everything.
struct RecvOptions {
  std::optional<std::string> request_id = {};
  std::optional<std::string> key = {};
  std::optional<Target> sender = {};
  std::optional<Duration> timeout = {};
};

struct PutOptions {
  std::string request_id = {};
  std::optional<std::string> key = {};  // Lets a reader ask by key, without the ticket.
  std::string meta = {};
  std::optional<std::uint32_t> readers = 1;  // Distinct endpoints. std::nullopt: any number.
  std::optional<Duration> ttl = {};
  std::optional<Duration> timeout = {};
  // If any are given, they take the place of `readers`: only endpoints of these names may get it,
  // and it ends when each has. One that has restarted may get it again until then.
  std::vector<std::string> reader_names = {};
  // Ends the ticket that has this key, in the same instant. A get by key has one of the two whole.
  bool replace = false;
};

// Places [begin, end) along one axis. An unset bound is that end of the axis.
struct Slice {
  std::optional<std::int64_t> begin = {};
  std::optional<std::int64_t> end = {};

  friend bool operator==(const Slice&, const Slice&) = default;
};

// Rows [begin, end) of one tensor's first dimension. With no bound, the whole tensor.
struct Selection {
  std::string name = {};
  std::optional<std::int64_t> begin = {};
  std::optional<std::int64_t> end = {};
  std::vector<Slice> inner = {};  // Of the second axis, the third, and so on.

  friend bool operator==(const Selection&, const Selection&) = default;
};

struct GetOptions {
  std::vector<Selection> select = {};  // Empty: every tensor.
  std::optional<Duration> timeout = {};
  // The tensors of these names are written here, and left out of the message. On a GPU the copies
  // follow the work that the stream holds at the call, and have ended when it returns, so the
  // stream never waits. After an error a target may be partly written, and is never written later.
  std::vector<TensorOut> into = {};
};

struct PeerStatus {
  Peer peer;
  bool up = false;
  std::optional<Path> path;      // The best path to it. Unset if the two allow none in common.
  std::string reason;            // Why that is not shm.
  std::uint64_t held_bytes = 0;  // Of ours, that it has yet to release.
  std::string channel;           // The channel behind that path.
};

// The outcome of one send. Dropping it loses nothing: Flush and Close report what nobody saw.
class TENSORFERRY_API Delivery {
 public:
  // Whether the sources may be overwritten. True from the start for a blocking send.
  bool staged() const;
  void WaitStaged(std::optional<Duration> timeout = {}) const;

  // Whether the message is in every receiver's inbox, or has failed.
  bool done() const;

  // Returns once the message is in every inbox. Otherwise throws the failure, naming the receivers
  // that it concerns. A Timeout from this wait leaves the send under way. Once a receiver has
  // closed without reading the message, this throws even if it has returned before.
  void Wait(std::optional<Duration> timeout = {}) const;
  // As Wait, but returns each receiver's failure, if it has one, in the order of the call.
  std::vector<std::optional<Error>> Outcomes(std::optional<Duration> timeout = {}) const;

  // Calls `callback` once, with the failure if there is one: at once if done, and otherwise on a
  // thread that the endpoint keeps for callbacks.
  void OnDone(std::function<void(const std::optional<Error>&)> callback) const;

 private:
  friend struct internal::Access;
  Delivery() = default;

  std::shared_ptr<internal::Engine> engine_;
  std::shared_ptr<internal::DeliveryState> state_;
};

// A named place that sends and receives messages of tensors. Every call is thread-safe.
// docs/guarantees.md says what is promised.
//
// A timeout of zero never blocks. An unset one is the `send_timeout` setting, except that Recv then
// waits until Close.
class TENSORFERRY_API Endpoint {
 public:
  // An empty name asks for a unique one. Throws ConfigError when the name is taken in its group,
  // or the settings do not fit this machine.
  explicit Endpoint(std::string name = {}, const Config& config = Config::FromEnvironment());
  Endpoint(Endpoint&& other) noexcept;
  Endpoint& operator=(Endpoint&& other) noexcept;
  // Closes, and logs what Close would have thrown.
  ~Endpoint();

  const std::string& name() const;
  // What peers pass as a Target: tcp://HOST:PORT when listening, else local://GROUP/NAME.
  const std::string& address() const;

  // Waits for the receiver, for credit and for room, copies the tensors, and returns once their
  // memory may be overwritten. When it throws, nothing was sent.
  Delivery Send(const Target& to, TensorList tensors, const SendOptions& options = {});
  // The same to several receivers, staged once. One that is lost or gone fails alone.
  Delivery SendToAll(const std::vector<Target>& to, TensorList tensors,
                     const SendOptions& options = {});

  // The oldest message that matches. Where one was lost or has expired, throws once in its place.
  // With a filter on a sender or a request, throws PeerLost rather than wait for a sender that has
  // gone.
  Message Recv(const RecvOptions& options = {});
  // As Recv, but std::nullopt instead of Timeout, and it waits only if given a timeout.
  std::optional<Message> TryRecv(const RecvOptions& options = {});

  // An uninitialised tensor in the arena, to be sent with no copy.
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype, std::optional<Duration> timeout = {});

  // Stages tensors for others to fetch, and returns their ticket: a short string of bytes.
  std::string Put(TensorList tensors, const PutOptions& options = {});
  // Fetches from the ticket's owner. Throws Expired once the ticket has ended.
  Message Get(std::string_view ticket, const GetOptions& options = {});
  // Fetches by key, waiting for the owner to put it.
  Message Get(const Target& owner, std::string_view key, const GetOptions& options = {});
  // The same, but std::nullopt if the key has not been put yet, or no owner connects within 20 ms.
  std::optional<Message> TryGet(const Target& owner, std::string_view key,
                                const GetOptions& options = {});
  // Restarts a ticket's TTL, or gives it a new one. Throws Expired once it has ended.
  void Renew(std::string_view ticket, std::optional<Duration> ttl = {},
             std::optional<Duration> timeout = {});
  // Ends a ticket, if it has not ended.
  void Drop(std::string_view ticket, std::optional<Duration> timeout = {});

  // Drops a request's waiting messages and tickets, here and at every peer that it has touched.
  // For `ttl` from now, calls that name the request throw Cancelled.
  void Cancel(const std::string& request_id);
  // Empties this inbox of a request, and nothing more. Returns how many messages went.
  std::size_t Discard(const std::string& request_id);

  // Waits until every send so far is done, then throws any failure or expiry that nobody has seen.
  void Flush(std::optional<Duration> timeout = {});
  // Flushes, wakes every waiting call with Closed, and frees everything that no view still holds.
  // The senders of unread messages are told. The endpoint is closed even when this throws.
  void Close(std::optional<Duration> timeout = {});

  std::vector<PeerStatus> peers() const;
  // A descriptor for poll or epoll, readable while an unfiltered Recv would not wait.
  int fileno() const;
  // For event loops with filtered receives: calls `wake` once, when a TryRecv that finds nothing
  // now may find something. It runs with the library's locks held, so it must be quick, and neither
  // throw nor call the library.
  void OnChange(std::function<void()> wake) const;

  // The metrics of docs/metrics.md without their prefix, each summed over its labels.
  std::map<std::string, double> stats() const;
  // The same metrics in Prometheus's text format.
  std::string metrics_text() const;
  // HOST:PORT of the metrics server. Empty when `metrics.listen` is off.
  std::string metrics_address() const;

 private:
  friend struct internal::Access;
  internal::Engine& engine() const;

  std::shared_ptr<internal::Engine> engine_;
};

}  // namespace tensorferry
