#include "tensorferry/endpoint.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "endpoint/core.h"
#include "endpoint/receive/receiving.h"
#include "endpoint/reporting/reporting.h"
#include "endpoint/send/sending.h"
#include "endpoint/send/source.h"
#include "endpoint/tickets/ticket_call.h"
#include "endpoint/tickets/ticketing.h"

namespace tensorferry {
namespace {

using internal::Engine;
using Section = internal::EventLoop::Section;

void CloseAndLog(const std::shared_ptr<internal::Core>& core) {
  if (const auto failure = core ? core->Close({}) : std::nullopt) {
    base::Log(LogLevel::kError, "{} closed with a failure that nobody has seen: {}",
              base::Quote(core->self().name), failure->what());
  }
}

}  // namespace

Endpoint::Endpoint(std::string name, const Config& config)
    : core_(base::MakeProcessBound<internal::Core>(std::move(name), config)) {}

Endpoint::Endpoint(Endpoint&& other) noexcept = default;

Endpoint& Endpoint::operator=(Endpoint&& other) noexcept {
  if (this != &other) CloseAndLog(std::exchange(core_, std::move(other.core_)));
  return *this;
}

Endpoint::~Endpoint() { CloseAndLog(core_); }

internal::Core& Endpoint::core() const {
  if (!core_) throw Closed("this endpoint has been moved from");
  return *core_;
}

const std::string& Endpoint::name() const { return core().self().name; }

const std::string& Endpoint::address() const { return core().self().address; }

Delivery Endpoint::Send(const Target& to, TensorList tensors, const SendOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::Access::MakeDelivery(core_,
                                          internal::Send(engine, {&to, 1}, tensors, options));
  });
}

Delivery Endpoint::SendToAll(const std::vector<Target>& to, TensorList tensors,
                             const SendOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::Access::MakeDelivery(core_, internal::Send(engine, to, tensors, options));
  });
}

Message Endpoint::Recv(const RecvOptions& options) {
  return core().Counted([&](Engine& engine) {
    const base::Time deadline = options.timeout ? engine.Deadline(options.timeout) : base::kNever;
    return internal::RecvWait(engine, options, !options.timeout).Await(deadline);
  });
}

std::optional<Message> Endpoint::TryRecv(const RecvOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::RecvWait(engine, options, false)
        .Poll(engine.Deadline(options.timeout.value_or(Duration::zero())));
  });
}

Buffer Endpoint::Empty(std::vector<std::int64_t> shape, DType dtype,
                       std::optional<Duration> timeout) {
  return core().Counted([&](Engine& engine) {
    return internal::MakeEmpty(engine, std::move(shape), dtype, engine.Deadline(timeout));
  });
}

std::string Endpoint::Put(TensorList tensors, const PutOptions& options) {
  return core().Counted([&](Engine& engine) { return internal::Put(engine, tensors, options); });
}

Message Endpoint::Get(std::string_view ticket, const GetOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::TicketCall(engine, ticket, {.select = options.select})
        .Await(engine.Deadline(options.timeout));
  });
}

Message Endpoint::Get(const Target& owner, std::string_view key, const GetOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::TicketCall(engine, owner, {.key = std::string(key), .select = options.select})
        .Await(engine.Deadline(options.timeout));
  });
}

std::optional<Message> Endpoint::TryGet(const Target& owner, std::string_view key,
                                        const GetOptions& options) {
  return core().Counted([&](Engine& engine) {
    return internal::TicketCall(
               engine, owner, {.key = std::string(key), .select = options.select, .at_once = true})
        .AwaitIfPut(engine.Deadline(options.timeout));
  });
}

void Endpoint::Renew(std::string_view ticket, std::optional<Duration> ttl,
                     std::optional<Duration> timeout) {
  core().Counted([&](Engine& engine) { internal::Renew(engine, ticket, ttl, timeout); });
}

void Endpoint::Drop(std::string_view ticket, std::optional<Duration> timeout) {
  core().Counted([&](Engine& engine) { internal::Drop(engine, ticket, timeout); });
}

void Endpoint::Cancel(const std::string& request_id) {
  core().Counted([&](Engine& engine) {
    if (request_id.empty()) throw InvalidArgument("a cancel needs a request_id");
    protocol::CheckName("request_id", request_id);
    const Section section(engine.reactor());
    engine.RequirePhase();
    engine.node().Cancel(request_id);
  });
}

std::size_t Endpoint::Discard(const std::string& request_id) {
  return core().Counted([&](Engine& engine) {
    const Section section(engine.reactor());
    engine.RequirePhase();
    return engine.node().Discard(request_id);
  });
}

void Endpoint::Flush(std::optional<Duration> timeout) {
  Engine& engine = core().engine();
  Section section(engine.reactor());
  engine.RequirePhase();
  if (const auto failure = engine.Flush(section, engine.Deadline(timeout))) failure->Raise();
}

void Endpoint::Close(std::optional<Duration> timeout) {
  const auto core = core_;  // A callback may destroy this endpoint meanwhile.
  if (const auto failure = core ? core->Close(timeout) : std::nullopt) failure->Raise();
}

std::vector<PeerStatus> Endpoint::peers() const { return internal::ListPeers(core().engine()); }

int Endpoint::fileno() const {
  Engine& engine = core().engine();
  const Section section(engine.reactor());
  return engine.InboxDescriptor();
}

void Endpoint::OnChange(std::function<void()> wake) const {
  Section(core().engine().reactor()).OnChange(std::move(wake));
}

std::map<std::string, double> Endpoint::stats() const {
  return metrics::Flatten(internal::TakeSnapshot(core().engine()));
}

std::string Endpoint::metrics_text() const {
  return metrics::Render(internal::TakeSnapshot(core().engine()));
}

std::string Endpoint::metrics_address() const { return core().metrics_address(); }

}  // namespace tensorferry
