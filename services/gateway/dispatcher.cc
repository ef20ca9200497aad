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
constexpr Duration kLastWords = std::chrono::seconds(2);
constexpr Duration kTimeForCause = std::chrono::milliseconds(250);
// So much of the client's id shows in the transport's.
constexpr std::size_t kShownIdBytes = 128;

}  // namespace

Dispatcher::Dispatcher(const pipeline::Spec& spec, pipeline::Service& service)
    : service_(service),
      salt_(base::RandomId()),
      self_(pipeline::ToParty(service.self())),
      roster_(spec, service) {
  thread_ = base::StartThread("tf-dispatch", [this] {
    service_.Serve(
        [this](const pb::Envelope& envelope, const Message& message) { Handle(envelope, message); },
        [this] { return Tick(); });
  });
}

Dispatcher::~Dispatcher() {
  service_.Close(kLastWords);
  thread_.join();
}

bool Dispatcher::IsReady(const pipeline::PipelineSpec& pipeline) const {
  const std::lock_guard lock(mutex_);
  return roster_.Lacking(pipeline) == nullptr;
}

void Dispatcher::Handle(const pb::Envelope& envelope, const Message& message) {
  const std::lock_guard lock(mutex_);
  const auto found = exchanges_.find(envelope.request());
  if (envelope.has_status()) {
    roster_.OnStatus(message.sender(), envelope.status());
    roster_changed_.notify_all();
  } else if (found != exchanges_.end()) {
    found->second->Handle(envelope, message);
  } else if (envelope.has_failure()) {
    TellToCancel(pipeline::ToParty(message.sender()), envelope.request());
  }
}

Duration Dispatcher::Tick() {
  const std::lock_guard lock(mutex_);
  std::set<std::uint64_t> live = service_.LivePeers();
  roster_.ForgetAllBut(live);
  std::erase_if(live, [this](std::uint64_t instance) { return roster_.IsGivenUp(instance); });
  for (const auto& [id, exchange] : exchanges_) exchange->Check(live);
  roster_.Tick([this](std::uint64_t instance) {
    return std::ranges::any_of(exchanges_,
                               [&](const auto& entry) { return entry.second->Needs(instance); });
  });
  return exchanges_.empty() ? kIdleTick : pipeline::Service::kBusyTick;
}

void Dispatcher::Fail(const std::string& id, const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (const auto found = exchanges_.find(id); found != exchanges_.end())
    found->second->Fail(failure);
}

void Dispatcher::TellToCancel(const pb::Party& party, const std::string& id) {
  pb::Envelope envelope = pipeline::About(id);
  envelope.mutable_cancel();
  service_.Tell(pipeline::ToPeer(party), envelope);
}

Dispatcher::Exchange::Exchange(Dispatcher& dispatcher, const pipeline::PipelineSpec& pipeline,
                               pb::Route about, base::Time deadline)
    : dispatcher_(dispatcher) {
  Roster& roster = dispatcher.roster_;
  std::unique_lock lock(dispatcher.mutex_);
  roster.ForgetAllBut(dispatcher.service_.LivePeers());
  const base::Time give_up =
      base::After(base::Clock::now(), dispatcher.service_.config().peer_timeout);
  if (!Await(dispatcher.roster_changed_, lock, give_up,
             [&] { return roster.Lacking(pipeline) == nullptr; })) {
    throw Failure(Code::kUnavailable, fmt::format("stage {} has no ready replica",
                                                  base::Quote(*roster.Lacking(pipeline))));
  }
  roster.Choose(pipeline, about);
  for (const pb::Hop& hop : about.hops()) hops_.push_back({hop.replicas(0)});
  // Clients may repeat an id, and the transport remembers those that were cancelled.
  const std::string id = fmt::format("{}#{:x}", about.client_id().substr(0, kShownIdBytes),
                                     dispatcher.salt_ + ++dispatcher.started_);
  outlet_.emplace(dispatcher.service_,
                  pipeline::Outlet::Setup{
                      id, std::move(about), 0, dispatcher.self_, deadline,
                      [&dispatcher, id](const Failure& failure) { dispatcher.Fail(id, failure); }});
  dispatcher.exchanges_.emplace(id, this);
  for (const Hop& hop : hops_) roster.AddLoad(hop.replica.instance(), 1);
}

Dispatcher::Exchange::~Exchange() {
  const std::lock_guard lock(dispatcher_.mutex_);
  Fail({Code::kCancelled, "the call has ended"});
  dispatcher_.exchanges_.erase(id());
}

void Dispatcher::Exchange::Send(TensorList tensors, const std::string& meta) {
  try {
    outlet_->Send(tensors, meta);
    {
      const std::lock_guard lock(dispatcher_.mutex_);
      OnPassed(0, *outlet_->receiver());
    }
    outlet_->End();
  } catch (const Error& error) {
    // An earlier failure is the cause, and stands.
    const std::lock_guard lock(dispatcher_.mutex_);
    Fail({Failure::Of(error).code(),
          fmt::format("cannot send to stage {}: {}",
                      base::Quote(outlet_->setup().route.hops(0).stage()), error.what())});
  }
}

std::optional<Message> Dispatcher::Exchange::Next() {
  std::unique_lock lock(dispatcher_.mutex_);
  if (!Await(changed_, lock, outlet_->setup().deadline,
             [this] { return ended_ || !outputs_.empty(); })) {
    Fail({Code::kCancelled, "the call has ended"});
  }
  if (outputs_.empty() && failure_) throw Failure(*failure_);
  if (outputs_.empty()) return std::nullopt;
  Message message = std::move(outputs_.front());
  outputs_.pop_front();
  if (const auto credit = inlet_.Take(id(), message); credit && !ended_)
    dispatcher_.service_.Tell(inlet_.sender(), *credit);
  return message;
}

void Dispatcher::Exchange::Handle(const pb::Envelope& envelope, const Message& message) {
  if (ended_) return;
  if (envelope.has_failure()) {
    OnFailure({pipeline::FailureCode(envelope.failure().code()), envelope.failure().text()});
  } else if (envelope.has_passed()) {
    OnPassed(envelope.passed().position(), envelope.passed().replica());
  } else if (envelope.has_complete()) {
    // Word that it was passed on may have died with the hop before.
    OnPassed(std::size_t{envelope.complete().position()} + 1, pipeline::ToParty(message.sender()));
    OnComplete(envelope.complete().position());
  } else if (envelope.has_data() && !failure_) {
    try {
      std::optional<Message> output = inlet_.Accept(envelope.data(), message);
      if (output) outputs_.push_back(std::move(*output));
      for (std::size_t i = 0; envelope.data().end() && i < hops_.size(); ++i) OnComplete(i);
      ended_ = envelope.data().end();
      changed_.notify_all();
    } catch (const Failure& failure) {
      OnFailure(failure);
    }
  }
}

// A receiver sees only a gap. Its sender, who may be about to report, knows the cause.
void Dispatcher::Exchange::OnFailure(const Failure& failure) {
  if (failure.code() != Code::kDataLoss) return Fail(failure);
  if (failure_) return;
  failure_ = failure;
  fail_at_ = base::Clock::now() + kTimeForCause;
}

void Dispatcher::Exchange::OnPassed(std::size_t position, const pb::Party& replica) {
  if (position >= hops_.size() || hops_[position].holds || hops_[position].complete) return;
  dispatcher_.roster_.AddLoad(hops_[position].replica.instance(), -1);
  dispatcher_.roster_.AddLoad(replica.instance(), 1);
  hops_[position] = {.replica = replica, .holds = true};
}

void Dispatcher::Exchange::OnComplete(std::size_t position) {
  if (position >= hops_.size() || std::exchange(hops_[position].complete, true)) return;
  dispatcher_.roster_.AddLoad(hops_[position].replica.instance(), -1);
}

void Dispatcher::Exchange::Fail(const Failure& failure) {
  if (std::exchange(ended_, true)) return;
  failure_ = failure;
  CancelEverywhere();
  for (std::size_t i = 0; i < hops_.size(); ++i) OnComplete(i);
  changed_.notify_all();
}

// Where it is not known who holds the request, any candidate may, or may be about to.
void Dispatcher::Exchange::CancelEverywhere() {
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    if (hops_[i].complete) continue;
    for (const pb::Party& party : outlet_->setup().route.hops(static_cast<int>(i)).replicas()) {
      if (!hops_[i].holds || party.instance() == hops_[i].replica.instance())
        dispatcher_.TellToCancel(party, id());
    }
  }
  try {
    dispatcher_.service_.endpoint().Cancel(id());
  } catch (const Closed&) {
    // The workers see the gateway go.
  }
}

void Dispatcher::Exchange::Check(const std::set<std::uint64_t>& live) {
  if (ended_) return;
  if (base::Clock::now() >= fail_at_) Fail(Failure(*failure_));
  if (dispatcher_.service_.IsCancelled(id()))
    Fail({Code::kUnavailable, "a worker lost touch with the gateway, and gave the request up"});
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    const Hop& hop = hops_[i];
    if (!hop.holds || hop.complete || live.contains(hop.replica.instance())) continue;
    Fail({Code::kUnavailable,
          fmt::format("stage {} ({}): the worker was lost while it held the request",
                      base::Quote(outlet_->setup().route.hops(static_cast<int>(i)).stage()),
                      base::Printable(hop.replica.name()))});
  }
}

bool Dispatcher::Exchange::Needs(std::uint64_t instance) const {
  for (std::size_t i = 0; i < hops_.size(); ++i) {
    if (hops_[i].complete) continue;
    const auto& candidates = outlet_->setup().route.hops(static_cast<int>(i)).replicas();
    if (hops_[i].holds ? hops_[i].replica.instance() == instance
                       : std::ranges::count(candidates, instance, &pb::Party::instance) > 0) {
      return true;
    }
  }
  return false;
}

}  // namespace tensorferry::gateway
