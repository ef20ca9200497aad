#include "pipeline/worker/inputs.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "endpoint/service_access.h"

namespace tensorferry::pipeline {
namespace {

// One source of a join may be waiting for another to go on, as when both follow the client's
// stream. So a join that waits gives credit, for up to this much besides each source's first
// message.
constexpr std::uint64_t kMostAheadOfJoin = 256 * kMiB;

}  // namespace

StageInputs::StageInputs(const pb::Route& route, std::uint32_t position)
    : joins_(route.stages(static_cast<int>(position)).join()) {
  for (int i = 0; i < route.edges_size(); ++i) {
    if (route.edges(i).to() == position)
      edges_.emplace(i, Edge{{NameAt(route, route.edges(i).from()), kStageWindow}});
  }
  open_edges_ = edges_.size();
}

void StageInputs::Accept(const pb::Data& data, const Message& message) {
  const auto found = edges_.find(data.step().edge());
  if (found == edges_.end() || found->second.has_ended)
    throw Failure(Code::kDataLoss, "a message has come by no edge of its route");
  Edge& edge = found->second;
  std::optional<Message> input = edge.receiver.Accept(data, message);
  if (!input) {
    edge.has_ended = true;
    --open_edges_;
    return;
  }
  const bool is_later = std::exchange(edge.has_sent, true);
  if (is_later && awaits_join()) {
    edge.is_ahead = true;
    ahead_of_join_ += CostOf(*input);
  }
  queue_.push_back({std::move(*input), found->first, base::Clock::now()});
  if (ahead_of_join_ <= kMostAheadOfJoin) return;
  const auto late = std::ranges::find_if(
      edges_, [](const auto& one) { return !one.second.has_sent && !one.second.has_ended; });
  throw Failure(Code::kResourceExhausted,
                fmt::format("over {} have come while its join waits for {}",
                            base::FormatBytes(kMostAheadOfJoin),
                            base::Quote(late->second.receiver.source())));
}

bool StageInputs::awaits_join() const {
  return joins_ && std::ranges::any_of(edges_, [](const auto& one) {
           return !one.second.has_sent && !one.second.has_ended;
         });
}

bool StageInputs::has_work() const {
  if (!awaits_join()) return !queue_.empty() || has_only_the_end();
  // A large first message blocks its source as soon as a second follows.
  return std::ranges::any_of(
      edges_, [](const auto& one) { return one.second.is_ahead && !one.second.has_ended; });
}

void StageInputs::Read(Queued& queued) {
  Edge& edge = edges_.at(queued.edge);
  if (!std::exchange(queued.is_read, true)) edge.due += edge.receiver.Read(queued.message);
}

StageInputs::Item StageInputs::TakeJoined() {
  std::map<std::uint32_t, Message> firsts;
  base::Time arrived;
  std::deque<Queued> rest;
  for (Queued& queued : queue_) {
    if (firsts.try_emplace(queued.edge, queued.message).second) {
      Read(queued);
      arrived = queued.arrived;
    } else {
      rest.push_back(std::move(queued));
    }
  }
  queue_ = std::move(rest);
  std::vector<Message> parts;
  parts.reserve(firsts.size());
  for (auto& [edge, message] : firsts) parts.push_back(std::move(message));
  try {
    return {internal::Join(parts), arrived};
  } catch (const InvalidArgument& error) {
    throw Failure(Code::kInternal, fmt::format("cannot join: {}", error.what()));
  }
}

std::optional<StageInputs::Item> StageInputs::Take() {
  has_started_ = true;
  if (awaits_join()) {
    for (auto next = queue_.rbegin(); next != queue_.rend() && !next->is_read; ++next) Read(*next);
    for (auto& [index, edge] : edges_) edge.is_ahead = false;
    return std::nullopt;
  }
  if (has_only_the_end()) {
    is_end_taken_ = true;
    return Item{};
  }
  if (queue_.empty()) return std::nullopt;
  if (std::exchange(joins_, false)) return TakeJoined();
  Read(queue_.front());
  Item item{std::move(queue_.front().message), queue_.front().arrived};
  queue_.pop_front();
  return item;
}

std::vector<StageInputs::Credit> StageInputs::TakeCredits() {
  std::vector<Credit> credits;
  for (auto& [index, edge] : edges_) {
    if (!has_started_ || (!edge.has_sent && !edge.has_ended)) continue;
    const std::uint64_t due = std::exchange(edge.due, 0);
    if (!std::exchange(edge.knows_of_start, true) || (due != 0 && !edge.has_ended))
      credits.push_back({edge.receiver.sender(), index, due, edge.has_ended});
  }
  return credits;
}

void StageInputs::Clear() {
  queue_.clear();
  joins_ = false;
  is_end_taken_ = true;
}

}  // namespace tensorferry::pipeline
