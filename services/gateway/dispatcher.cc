#include "gateway/dispatcher.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"
#include "base/text.h"
#include "base/thread.h"
#include "gateway/waiting.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kIdleTick = std::chrono::milliseconds(400);
constexpr Duration kCloseTimeout = std::chrono::seconds(2);
constexpr Duration kWaitForCause = std::chrono::milliseconds(250);
// The endpoint's request id begins with up to this much of the client's.
constexpr std::size_t kShownIdBytes = 128;

}  // namespace

Dispatcher::Dispatcher(const pipeline::Spec& spec, pipeline::Service& service)
    : service_(service),
      first_id_(base::RandomId()),
      self_(pipeline::ToParty(service.self())),
      replicas_(spec, service) {
  thread_ = base::StartThread("tf-dispatch", [this] {
    service_.Serve(
        [this](const pb::Envelope& envelope, const Message& message) { Handle(envelope, message); },
        [this] { return Tick(); });
  });
}

Dispatcher::~Dispatcher() {
  service_.Close(kCloseTimeout);
  thread_.join();
}

bool Dispatcher::IsReady(const pipeline::PipelineSpec& pipeline) const {
  const base::MutexLock lock(mutex_);
  return replicas_.FirstUnreadyStage(pipeline) == nullptr;
}

void Dispatcher::Handle(const pb::Envelope& envelope, const Message& message) {
  const base::MutexLock lock(mutex_);
  const auto found = requests_.find(envelope.request());
  if (envelope.has_status()) {
    replicas_.OnStatus(message.sender(), envelope.status());
    replicas_changed_.notify_all();
  } else if (found != requests_.end()) {
    found->second->Handle(envelope, message);
  } else if (envelope.has_failure()) {
    TellToCancel(pipeline::ToParty(message.sender()), envelope.request());
  }
}

Duration Dispatcher::Tick() {
  const base::MutexLock lock(mutex_);
  std::set<std::uint64_t> live = service_.LivePeers();
  replicas_.ForgetAllBut(live);
  std::erase_if(live, [this](std::uint64_t instance)
                          TF_REQUIRES(mutex_) { return replicas_.IsGivenUp(instance); });
  for (const auto& [id, request] : requests_) request->Check(live);
  replicas_.Tick([this](std::uint64_t instance) TF_REQUIRES(mutex_) {
    return std::ranges::any_of(requests_,
                               [&](const auto& entry) { return entry.second->Needs(instance); });
  });
  return requests_.empty() ? kIdleTick : pipeline::Service::kBusyTick;
}

void Dispatcher::Fail(const std::string& id, const Failure& failure) {
  const base::MutexLock lock(mutex_);
  if (const auto found = requests_.find(id); found != requests_.end()) found->second->Fail(failure);
}

void Dispatcher::TellToCancel(const pb::Party& party, const std::string& id) {
  pb::Envelope envelope = pipeline::EnvelopeFor(id);
  envelope.mutable_cancel();
  service_.SendEnvelope(pipeline::ToPeer(party), envelope);
}

Dispatcher::RoutedRequest::RoutedRequest(Dispatcher& dispatcher,
                                         const pipeline::PipelineSpec& pipeline, pb::Route route,
                                         base::Time deadline)
    : dispatcher_(dispatcher) {
  ReplicaSet& replicas = dispatcher.replicas_;
  base::MutexLock lock(dispatcher.mutex_);
  replicas.ForgetAllBut(dispatcher.service_.LivePeers());
  const base::Time give_up =
      base::After(base::Clock::now(), dispatcher.service_.config().peer_timeout);
  if (!Await(dispatcher.replicas_changed_, lock, give_up, [&]() TF_REQUIRES(dispatcher.mutex_) {
        return replicas.FirstUnreadyStage(pipeline) == nullptr;
      })) {
    throw Failure(Code::kUnavailable,
                  fmt::format("stage {} has no ready replica",
                              base::Quote(*replicas.FirstUnreadyStage(pipeline))));
  }
  replicas.Choose(pipeline, route);
  for (const pb::Hop& hop : route.hops()) hops_.push_back({hop.replicas(0)});
  // Clients may repeat an id, and endpoints remember the ids that were cancelled.
  const std::string id = fmt::format("{}#{:x}", route.client_id().substr(0, kShownIdBytes),
                                     dispatcher.first_id_ + ++dispatcher.started_);
  output_.emplace(dispatcher.service_,
                  pipeline::EdgeSender::Setup{
                      id, std::move(route), 0, dispatcher.self_, deadline,
                      [&dispatcher, id](const Failure& failure) { dispatcher.Fail(id, failure); }});
  dispatcher.requests_.emplace(id, this);
  for (const Hop& hop : hops_) replicas.AddLoad(hop.replica.instance(), 1);
}

Dispatcher::RoutedRequest::~RoutedRequest() {
  const base::MutexLock lock(dispatcher_.mutex_);
  Fail({Code::kCancelled, "the call has ended"});
  dispatcher_.requests_.erase(id());
}

void Dispatcher::RoutedRequest::Send(TensorList tensors, const std::string& meta) {
  try {
    output_->Send(tensors, meta);
    {
      const base::MutexLock lock(dispatcher_.mutex_);
      OnPassed(0, *output_->receiver());
    }
    output_->End();
  } catch (const Error& error) {
    // If the request has already failed, that failure is the cause and is kept.
    const base::MutexLock lock(dispatcher_.mutex_);
    Fail({Failure::Of(error).code(),
          fmt::format("cannot send to stage {}: {}",
                      base::Quote(output_->setup().route.hops(0).stage()), error.what())});
  }
}

std::optional<Message> Dispatcher::RoutedRequest::Next() {
  base::MutexLock lock(dispatcher_.mutex_);
  if (!Await(changed_, lock, output_->setup().deadline,
             [this]() TF_REQUIRES(dispatcher_.mutex_) { return ended_ || !outputs_.empty(); })) {
    Fail({Code::kCancelled, "the call has ended"});
  }
  if (outputs_.empty() && failure_) throw Failure(*failure_);
  if (outputs_.empty()) return std::nullopt;
  Message message = std::move(outputs_.front());
  outputs_.pop_front();
  if (const auto credit = input_.Take(id(), message); credit && !ended_)
    dispatcher_.service_.SendEnvelope(input_.sender(), *credit);
  return message;
}

void Dispatcher::RoutedRequest::Handle(const pb::Envelope& envelope, const Message& message) {
  dispatcher_.mutex_.AssertHeld();
  if (ended_) return;
  if (envelope.has_failure()) {
    OnFailure({pipeline::FailureCode(envelope.failure().code()), envelope.failure().text()});
  } else if (envelope.has_passed()) {
    OnPassed(envelope.passed().position(), envelope.passed().replica());
  } else if (envelope.has_complete()) {
    // The previous hop may have died before it reported passing the request on.
    OnPassed(std::size_t{envelope.complete().position()} + 1, pipeline::ToParty(message.sender()));
    OnComplete(envelope.complete().position());
  } else if (envelope.has_data() && !failure_) {
    try {
      std::optional<Message> output = input_.Accept(envelope.data(), message);
      if (output) outputs_.push_back(std::move(*output));
      for (std::size_t i = 0; envelope.data().end() && i < hops_.size(); ++i) OnComplete(i);
      ended_ = envelope.data().end();
      changed_.notify_all();
    } catch (const Failure& failure) {
      OnFailure(failure);
    }
  }
}

// A receiver that reports lost data has seen only a gap. Its sender knows the cause, so wait a
// moment for the sender to report.
void Dispatcher::RoutedRequest::OnFailure(const Failure& failure) {
  if (failure.code() != Code::kDataLoss) return Fail(failure);
  if (failure_) return;
  failure_ = failure;
  fail_at_ = base::Clock::now() + kWaitForCause;
}

void Dispatcher::RoutedRequest::OnPassed(std::size_t position, const pb::Party& replica) {
  if (position >= hops_.size() || hops_[position].holds || hops_[position].complete) return;
  dispatcher_.replicas_.AddLoad(hops_[position].replica.instance(), -1);
  dispatcher_.replicas_.AddLoad(replica.instance(), 1);
  hops_[position] = {.replica = replica, .holds = true};
}

void Dispatcher::RoutedRequest::OnComplete(std::size_t position) {
  if (position >= hops_.size() || std::exchange(hops_[position].complete, true)) return;
  dispatcher_.replicas_.AddLoad(hops_[position].replica.instance(), -1);
}

void Dispatcher::RoutedRequest::Fail(const Failure& failure) {
  dispatcher_.mutex_.AssertHeld();
  if (std::exchange(ended_, true)) return;
  failure_ = failure;
  CancelEverywhere();
  for (std::size_t i = 0; i < hops_.size(); ++i) OnComplete(i);
  changed_.notify_all();
}

// If it is not yet known which replica of a stage has the request, every candidate is told.
void Dispatcher::RoutedRequest::CancelEverywhere() {
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    if (hops_[i].complete) continue;
    for (const pb::Party& party : output_->setup().route.hops(static_cast<int>(i)).replicas()) {
      if (!hops_[i].holds || party.instance() == hops_[i].replica.instance())
        dispatcher_.TellToCancel(party, id());
    }
  }
  try {
    dispatcher_.service_.endpoint().Cancel(id());
  } catch (const Closed&) {
    // Workers cancel the requests of a gateway that has closed.
  }
}

void Dispatcher::RoutedRequest::Check(const std::set<std::uint64_t>& live) {
  dispatcher_.mutex_.AssertHeld();
  if (ended_) return;
  if (base::Clock::now() >= fail_at_) Fail(Failure(*failure_));
  if (dispatcher_.service_.IsCancelled(id()))
    Fail({Code::kUnavailable, "a worker lost touch with the gateway, and gave the request up"});
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    const Hop& hop = hops_[i];
    if (!hop.holds || hop.complete || live.contains(hop.replica.instance())) continue;
    Fail({Code::kUnavailable,
          fmt::format("stage {} ({}): the worker was lost while it held the request",
                      base::Quote(output_->setup().route.hops(static_cast<int>(i)).stage()),
                      base::Printable(hop.replica.name()))});
  }
}

bool Dispatcher::RoutedRequest::Needs(std::uint64_t instance) const {
  dispatcher_.mutex_.AssertHeld();
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    if (hops_[i].complete) continue;
    const auto& candidates = output_->setup().route.hops(static_cast<int>(i)).replicas();
    if (hops_[i].holds ? hops_[i].replica.instance() == instance
                       : std::ranges::count(candidates, instance, &pb::Party::instance) > 0) {
      return true;
    }
  }
  return false;
}

}  // namespace tensorferry::gateway
