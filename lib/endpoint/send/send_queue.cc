#include "endpoint/send/send_queue.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "base/text.h"
#include "endpoint/send/send_call.h"

namespace tensorferry::internal {
namespace {

constexpr std::size_t kMaxQueuedSends = 65536;

// A thread looks past at most this many sends that cannot go.
constexpr int kMaxSkipped = 16;

template <typename Step>
std::optional<Error> Attempt(const Step& step) TF_NO_THREAD_SAFETY_ANALYSIS {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Exhausted(error.what());
  }
}

// A send holds its tensors' owners, whose destructors are the user's code. That may close this
// endpoint, so it runs neither under the lock nor where it would hold up a send.
void Dispose(SendContext& context, std::shared_ptr<SendCall> call) {
  context.task_queues.Post("owners", [call = std::move(call)] {});
}

}  // namespace

void SendQueue::Add(SendContext& context, EventLoop::Lock& lock, std::shared_ptr<SendCall> call) {
  const SendOrder& order = context.order;
  const bool may_wait = call->may_wait_for_the_queue();
  const bool is_notice =
      !may_wait && call->header().layout.size() == 0 && call->header().meta.size() < kKiB;
  if (!lock.WaitUntil(may_wait ? call->deadline() : base::Time(), [&]() TF_LOCKED {
        call->RequireWanted();
        return is_notice || (order.held() < kMaxQueuedSends &&
                             order.held_descriptor_bytes() < context.state.descriptor_limit());
      })) {
    throw Timeout(fmt::format(
        "cannot send {}: {} non-blocking sends are waiting, with {} of meta and tables, and the "
        "limits are {} and {} (heap.max)",
        call->header().Describe(), order.held(), base::FormatBytes(order.held_descriptor_bytes()),
        kMaxQueuedSends, base::FormatBytes(context.state.descriptor_limit())));
  }
  const std::string key = call->first_receiver().Key();
  SendQueue& queue = context.queues[key];
  queue.key_ = key;
  const std::uint64_t position = call->Accept(queue);
  queue.by_deadline_.emplace(call->deadline(), position);
  std::set<std::uint64_t>& request = queue.by_request_[call->header().request_id];
  request.insert(position);
  queue.calls_.emplace(position, std::move(call));
  if (request.size() == 1) queue.MakeFirst(context, position);
  lock.Changed();
}

void SendQueue::MakeFirst(SendContext& context, std::uint64_t position) {
  const std::size_t index = protocol::SizeRangeOf(calls_.at(position)->cost());
  Range& range = ranges_.at(index);
  range.firsts.insert(position);
  if (std::exchange(range.has_thread, true)) return;
  context.task_queues.Post(fmt::format("send {} {}", index, key_),
                           [this, &context, &range] { Serve(context, range); });
}

std::shared_ptr<SendCall> SendQueue::Remove(SendContext& context, std::uint64_t position) {
  std::shared_ptr<SendCall> call = std::move(calls_.extract(position).mapped());
  by_deadline_.erase({call->deadline(), position});
  ranges_.at(protocol::SizeRangeOf(call->cost())).firsts.erase(position);
  const auto request = by_request_.find(call->header().request_id);
  request->second.erase(position);
  if (request->second.empty()) {
    by_request_.erase(request);
  } else {
    MakeFirst(context, *request->second.begin());
  }
  return call;
}

SendQueue::Choice SendQueue::Choose(SendContext& context, const Range& range) {
  Choice none;
  int skipped = 0;
  for (const std::uint64_t position : range.firsts) {
    SendCall& call = *calls_.at(position);
    SendCall::Readiness readiness = SendCall::Readiness::kAdmitted;
    std::optional<Error> failure = Attempt([&]() TF_LOCKED {
      readiness = call.TryAdmit();
      if (readiness == SendCall::Readiness::kWaits && context.sessions.now() >= call.deadline())
        call.ExplainRefusal();
    });
    if (failure || readiness == SendCall::Readiness::kAdmitted)
      return {Remove(context, position), std::move(failure)};
    if (readiness == SendCall::Readiness::kWaits)
      none.waits_until = std::min(none.waits_until.value_or(base::kNever), call.deadline());
    if (++skipped == kMaxSkipped) break;
  }
  return none;
}

bool SendQueue::IsStagingBefore(std::uint64_t position) const {
  return std::ranges::any_of(
      ranges_, [&](const Range& range) { return range.staging && *range.staging < position; });
}

// Returns no call once the range is empty.
SendQueue::Choice SendQueue::Await(SendContext& context, EventLoop::Lock& lock,
                                   const Range& range) {
  Choice choice = Choose(context, range);
  const auto is_over = [&] { return choice.call || range.firsts.empty(); };
  while (!is_over()) {
    const base::Time until =
        std::min(choice.waits_until.value_or(base::kNever), lock.now() + kCheckInterval);
    if (lock.WaitUntil(until, [&]() TF_LOCKED {
          choice = Choose(context, range);
          return is_over();
        })) {
      break;
    }
    // To wait for an earlier send's copy is not to be stuck. If that one is, it calls this itself.
    if (choice.waits_until || !IsStagingBefore(*range.firsts.begin())) FailOverdue(context, lock);
  }
  return choice;
}

// Returns no call once the thread has no more to do. The queue may then be gone.
SendQueue::Choice SendQueue::Take(SendContext& context, Range& range) {
  EventLoop::Lock lock(context.loop);
  range.staging.reset();
  Choice choice = Await(context, lock, range);
  if (choice.call) {
    range.staging = choice.call->position();
    lock.Changed();
  } else {
    range.has_thread = false;
    if (std::ranges::none_of(ranges_, &Range::has_thread)) context.queues.erase(std::string(key_));
  }
  return choice;
}

void SendQueue::Serve(SendContext& context, Range& range) {
  while (true) {
    Choice choice = Take(context, range);
    if (!choice.call) return;
    SendCall& call = *choice.call;
    std::optional<Error>& failure = choice.failure;
    if (!failure) failure = Attempt([&] { call.Stage(call.held_tensors()); });
    call.ReleaseTensors();
    EventLoop::Lock lock(context.loop);
    if (!failure) failure = Attempt([&]() TF_LOCKED { call.SendDescriptors(); });
    call.Finish(failure);
    lock.Changed();
  }
}

void SendQueue::FailOverdue(SendContext& context, EventLoop::Lock& lock) {
  const std::uint64_t cancels = context.requests.cancels();
  const bool any_cancel = std::exchange(seen_cancels_, cancels) != cancels;
  std::vector<std::pair<std::uint64_t, Error>> overdue;
  for (const auto& [deadline, position] : by_deadline_) {
    const bool is_late = deadline <= lock.now();
    if (!is_late && !any_cancel) break;
    SendCall& call = *calls_.at(position);
    const auto failure = Attempt([&]() TF_LOCKED {
      call.RequireWanted();
      if (is_late) call.ExplainRefusal();
    });
    if (failure) overdue.emplace_back(position, *failure);
  }
  for (const auto& [position, failure] : overdue) {
    std::shared_ptr<SendCall> call = Remove(context, position);
    call->Finish(failure);
    Dispose(context, std::move(call));
    lock.Changed();
  }
}

}  // namespace tensorferry::internal
