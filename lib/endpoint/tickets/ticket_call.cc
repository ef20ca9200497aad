#include "endpoint/tickets/ticket_call.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <memory>
#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

Target OwnerOf(const protocol::TicketId& ticket) {
  return Peer{.address = ticket.address, .instance = ticket.owner};
}

}  // namespace

// Its end abandons a call that has no answer yet, and waits until the fetch has let go of the
// targets. No timeout or interrupt ends that wait.
class TicketCall::Lending {
 public:
  explicit Lending(TicketCall& call) : call_(call) {
    if (!call.landing_) return;
    const auto loan = std::make_shared<Loan>(call.landing_->LendableTargets());
    returned_ = loan->returned.get_future();
    call.request_.lent_targets = targets_ = {loan, &loan->targets};
  }
  ~Lending() {
    if (!targets_ || call_.fork_stamp_.inherited()) return;
    call_.Abandon();
    targets_.reset();
    returned_.wait();
  }
  Lending(const Lending&) = delete;
  Lending& operator=(const Lending&) = delete;

 private:
  struct Loan {
    explicit Loan(protocol::LentTargets lent) : targets(std::move(lent)) {}
    ~Loan() { returned.set_value(); }

    protocol::LentTargets targets;
    std::promise<void> returned;
  };

  TicketCall& call_;
  std::shared_ptr<const protocol::LentTargets> targets_;
  std::future<void> returned_;
};

TicketCall::TicketCall(ReceiveContext& context, const Target& owner,
                       protocol::TicketRequest request)
    : MessageWait(context), owner_(owner, context.state.self.group), request_(std::move(request)) {
  topic_ = {Topic::Kind::kTicketCall};
  protocol::CheckName("key", request_.key);
  if (request_.select.size() > protocol::kMaxTensors) {
    throw InvalidArgument(fmt::format("{} tensors are selected, and the limit is {}",
                                      request_.select.size(), protocol::kMaxTensors));
  }
  for (const Selection& selection : request_.select) {
    protocol::CheckName("tensor name", selection.name);
    if (selection.inner.size() < protocol::kMaxRank) continue;
    throw InvalidArgument(fmt::format("tensor {}: more axes are sliced than a tensor can have",
                                      base::Quote(selection.name)));
  }
}

TicketCall::TicketCall(ReceiveContext& context, std::string_view ticket,
                       protocol::TicketRequest request)
    : TicketCall(context, OwnerOf(protocol::DecodeTicket(ticket)), std::move(request)) {
  request_.ticket = protocol::DecodeTicket(ticket).id;
}

TicketCall::~TicketCall() { Abandon(); }

void TicketCall::Abandon() {
  if (call_ == 0 || std::exchange(has_ended_, true) || fork_stamp_.inherited()) return;
  const EventLoop::Lock lock(context_.loop);
  context_.ticket_calls.Abandon(call_);
}

void TicketCall::SetTargets(std::vector<TensorOut> targets, ParallelCopier& copier) {
  if (targets.size() > protocol::kMaxTensors)
    throw InvalidArgument("there are more targets than a message has tensors");
  for (const TensorOut& out : targets) {
    protocol::CheckName("tensor name", out.name);
    request_.targets.emplace_back(out.name,
                                  protocol::FormOf(out.dtype, device::View::Of(out).PackedShape()));
  }
  if (!targets.empty()) landing_.emplace(std::move(targets), copier);
}

bool TicketCall::Start() {
  if (call_ != 0) return true;
  context_.state.RequirePhase();
  protocol::Session* session = context_.finder.Reach(owner_);
  if (session == nullptr) return false;
  topic_.number = call_ = context_.ticket_calls.Start(*session, request_);
  return true;
}

std::optional<protocol::InboundMessage> TicketCall::Take() {
  if (!Start()) return std::nullopt;
  auto answer = context_.ticket_calls.TakeAnswer(call_);
  has_ended_ = answer.has_value();
  // Closing fails every call as if its owner had been lost.
  if (!answer || answer->gap) context_.state.RequirePhase();
  return answer;
}

void TicketCall::Return(protocol::InboundMessage message) {
  context_.ticket_calls.KeepForRetry(request_, std::move(message));
}

Error TicketCall::ExplainTimeout() {
  const std::string what = request_.ticket != 0 ? fmt::format("ticket {}", request_.ticket)
                                                : "the key " + base::Quote(request_.key);
  if (call_ != 0)
    return Timeout(fmt::format("{} has not come from {} in time", what, owner_.Quoted()));
  const Error error = context_.finder.Unreached(owner_);
  return {error.code(), fmt::format("cannot ask for {}: {}", what, error.what())};
}

void TicketCall::LandArrivals(base::Time deadline) {
  if (!landing_) return;
  request_.wants_arrivals = true;
  try {
    while (true) {
      std::optional<protocol::Arrival> arrival;
      const auto has_news = [&]() TF_LOCKED {
        if (!Start()) return false;
        if (context_.ticket_calls.HasAnswer(call_)) return true;
        arrival = context_.ticket_calls.TakeArrival(call_);
        return arrival.has_value();
      };
      {
        EventLoop::Lock lock(context_.loop);
        lock.WaitUntil(deadline, has_news, topic_);
      }
      if (!arrival) break;
      // Bytes that a checksum has yet to pass may be replaced, if their channel fails.
      if (!arrival->header->checksum) landing_->Land(*arrival, deadline);
    }
  } catch (...) {
    landing_->AwaitCopies();
    throw;
  }
  landing_->AwaitCopies();
}

Message TicketCall::Land(const Message& message, base::Time deadline) {
  if (!landing_) return message;
  try {
    return landing_->Finish(message, deadline);
  } catch (...) {
    landing_->AwaitCopies();
    PutBack();
    throw;
  }
}

Message TicketCall::AwaitTensors(base::Time deadline) {
  const Lending lending(*this);
  LandArrivals(deadline);
  return Land(Await(deadline), deadline);
}

void TicketCall::AwaitAnswer(base::Time deadline) {
  if (!WaitForMessage(deadline)) RaiseTimeout();
}

std::optional<Message> TicketCall::AwaitIfPut(base::Time deadline) {
  constexpr Duration kTimeToConnect = std::chrono::milliseconds(20);
  {
    EventLoop::Lock lock(context_.loop);
    context_.state.RequirePhase();
    if (context_.finder.IsAbsent(owner_)) return std::nullopt;
    const auto reached = [&]() TF_LOCKED {
      context_.state.RequirePhase();
      return context_.finder.Reach(owner_) != nullptr;
    };
    if (!lock.WaitUntil(std::min(deadline, lock.now() + kTimeToConnect), reached))
      return std::nullopt;
  }
  const Lending lending(*this);
  LandArrivals(deadline);
  AwaitAnswer(deadline);
  return has_tensors() ? std::optional(Land(Open(), deadline)) : std::nullopt;
}

}  // namespace tensorferry::internal
