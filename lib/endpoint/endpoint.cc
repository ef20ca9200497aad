#include "tensorferry/endpoint.h"

#include <utility>

#include "base/hot_path.h"
#include "base/log.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"
#include "endpoint/receive/receiving.h"
#include "endpoint/tickets/ticket_call.h"

namespace tensorferry {
namespace {

using internal::EventLoop;
using internal::ReceiveContext;
using internal::TicketCall;

void CloseAndLog(const std::shared_ptr<internal::Engine>& engine) {
  if (const auto failure = engine ? engine->Close({}) : std::nullopt) {
    base::Log(LogLevel::kError, "{} closed with a failure that nobody has seen: {}",
              base::Quote(engine->self().name), failure->what());
  }
}

}  // namespace

Endpoint::Endpoint(std::string name, const Config& config)
    : engine_(base::MakeProcessBound<internal::Engine>(std::move(name), config)) {}

Endpoint::Endpoint(Endpoint&& other) noexcept = default;

Endpoint& Endpoint::operator=(Endpoint&& other) noexcept {
  if (this != &other) CloseAndLog(std::exchange(engine_, std::move(other.engine_)));
  return *this;
}

Endpoint::~Endpoint() { CloseAndLog(engine_); }

internal::Engine& Endpoint::engine() const {
  if (!engine_) throw Closed("this endpoint has been moved from");
  return *engine_;
}

const std::string& Endpoint::name() const { return engine().self().name; }

const std::string& Endpoint::address() const { return engine().self().address; }

Delivery Endpoint::Send(const Target& to, TensorList tensors, const SendOptions& options) {
  auto& context = engine().sending();
  return internal::Access::MakeDelivery(engine_, engine_->Counted([&] {
    return internal::Send(context, {&to, 1}, tensors, options);
  }));
}

Delivery Endpoint::SendToAll(const std::vector<Target>& to, TensorList tensors,
                             const SendOptions& options) {
  auto& context = engine().sending();
  return internal::Access::MakeDelivery(
      engine_, engine_->Counted([&] { return internal::Send(context, to, tensors, options); }));
}

TF_HOT_PATH Message Endpoint::Recv(const RecvOptions& options) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    return internal::RecvWait(context, options, !options.timeout)
        .Await(options.timeout ? context.state.Deadline(options.timeout) : base::kNever);
  });
}

std::optional<Message> Endpoint::TryRecv(const RecvOptions& options) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    return internal::RecvWait(context, options, false)
        .Poll(context.state.Deadline(options.timeout.value_or(Duration::zero())));
  });
}

Buffer Endpoint::Empty(std::vector<std::int64_t> shape, DType dtype,
                       std::optional<Duration> timeout) {
  auto& context = engine().sending();
  return engine_->Counted([&] {
    return context.stager.MakeEmpty(std::move(shape), dtype, context.state.Deadline(timeout));
  });
}

std::string Endpoint::Put(TensorList tensors, const PutOptions& options) {
  return engine().Counted([&] { return internal::Put(engine_->ticketing(), tensors, options); });
}

Message Endpoint::Get(std::string_view ticket, const GetOptions& options) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    TicketCall call(context, ticket, {.select = options.select});
    call.SetTargets(options.into, engine_->copier());
    return call.AwaitTensors(context.state.Deadline(options.timeout));
  });
}

Message Endpoint::Get(const Target& owner, std::string_view key, const GetOptions& options) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    TicketCall call(context, owner, {.key = std::string(key), .select = options.select});
    call.SetTargets(options.into, engine_->copier());
    return call.AwaitTensors(context.state.Deadline(options.timeout));
  });
}

std::optional<Message> Endpoint::TryGet(const Target& owner, std::string_view key,
                                        const GetOptions& options) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    TicketCall call(context, owner,
                    {.key = std::string(key), .select = options.select, .at_once = true});
    call.SetTargets(options.into, engine_->copier());
    return call.AwaitIfPut(context.state.Deadline(options.timeout));
  });
}

void Endpoint::Renew(std::string_view ticket, std::optional<Duration> ttl,
                     std::optional<Duration> timeout) {
  engine().Counted([&] { internal::Renew(engine_->ticketing(), ticket, ttl, timeout); });
}

void Endpoint::Drop(std::string_view ticket, std::optional<Duration> timeout) {
  engine().Counted([&] { internal::Drop(engine_->ticketing(), ticket, timeout); });
}

void Endpoint::Cancel(const std::string& request_id) {
  engine().Counted([&] {
    if (request_id.empty()) throw InvalidArgument("a cancel needs a request_id");
    protocol::CheckName("request_id", request_id);
    engine_->Cancel(request_id);
  });
}

std::size_t Endpoint::Discard(const std::string& request_id) {
  ReceiveContext& context = engine().receiving();
  return engine_->Counted([&] {
    const EventLoop::Lock lock(context.loop);
    context.state.RequirePhase();
    return context.queue.Discard(request_id);
  });
}

void Endpoint::Flush(std::optional<Duration> timeout) {
  auto& context = engine().sending();
  EventLoop::Lock lock(context.loop);
  context.state.RequirePhase();
  if (const auto failure = internal::Flush(context, lock, context.state.Deadline(timeout)))
    failure->Raise();
}

void Endpoint::Close(std::optional<Duration> timeout) {
  const auto engine = engine_;  // A callback may destroy this endpoint meanwhile.
  if (const auto failure = engine ? engine->Close(timeout) : std::nullopt) failure->Raise();
}

std::vector<PeerStatus> Endpoint::peers() const { return ListPeers(engine().reporting()); }

int Endpoint::fileno() const { return engine().InboxDescriptor(); }

void Endpoint::OnChange(std::function<void()> wake) const {
  EventLoop& loop = engine().receiving().loop;
  const EventLoop::Lock lock(loop);
  loop.waiters().Watch(std::move(wake));
}

std::map<std::string, double> Endpoint::stats() const {
  return metrics::Flatten(TakeSnapshot(engine().reporting()));
}

std::string Endpoint::metrics_text() const {
  return metrics::Render(TakeSnapshot(engine().reporting()));
}

std::string Endpoint::metrics_address() const { return engine().metrics_address(); }

}  // namespace tensorferry
