#include "pipeline/outputs.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::pipeline {

Outputs::Outputs(Service& service, EdgeSetup setup, std::uint32_t source, Announce announce)
    : service_(service), setup_(std::move(setup)), announce_(std::move(announce)) {
  for (int i = 0; i < setup_.route.edges_size(); ++i) {
    if (setup_.route.edges(i).from() == source) edges_.emplace_back(service, setup_, i);
  }
}

EdgeSender* Outputs::Find(std::uint32_t edge) {
  const auto found =
      std::ranges::find(edges_, edge, [](const Edge& one) { return one.sender.index(); });
  return found == edges_.end() ? nullptr : &found->sender;
}

bool Outputs::reaches_client() const {
  return std::ranges::any_of(edges_, &EdgeSender::leads_to_client, &Edge::sender);
}

bool Outputs::keeps() const {
  return std::ranges::any_of(edges_, &EdgeSender::keeps, &Edge::sender);
}

bool Outputs::is_blocked() const {
  return std::ranges::any_of(edges_, &EdgeSender::is_blocked, &Edge::sender);
}

std::int64_t Outputs::unread() const {
  std::int64_t most = 0;
  for (const Edge& edge : edges_) most = std::max(most, edge.sender.unread());
  return most;
}

const google::protobuf::RepeatedPtrField<std::string>& Outputs::WhenOf(const Edge& edge) const {
  if (edge.sender.leads_to_client()) return pb::Route::Stage::default_instance().when();
  return setup_.route.stages(static_cast<int>(edge.sender.target())).when();
}

void Outputs::Say(const Edge& edge, bool skips) const {
  if (edge.sender.leads_to_client()) return;
  pb::Reach reach;
  reach.set_edge(edge.sender.index());
  reach.set_skips(skips);
  announce_(reach);
}

std::vector<EdgeSender*> Outputs::Choose(
    const std::string& to, const std::function<bool(const std::string&)>& has_tensor) {
  std::vector<EdgeSender*> chosen;
  for (Edge& edge : edges_) {
    if (!to.empty() && NameAt(setup_.route, edge.sender.target()) != to) continue;
    const auto missing = std::ranges::find_if_not(WhenOf(edge), has_tensor);
    if (missing != WhenOf(edge).end() && !to.empty()) {
      throw InvalidArgument(fmt::format("{} takes only messages that have {}", base::Quote(to),
                                        base::Quote(*missing)));
    }
    if (missing != WhenOf(edge).end()) continue;
    if (!std::exchange(edge.is_used, true)) Say(edge, false);
    chosen.push_back(&edge.sender);
  }
  if (edges_.empty())
    throw InvalidArgument(
        "no stage has this one in its `from`, and it is not in the pipeline's `reply`");
  if (!chosen.empty() || to.empty()) return chosen;
  std::vector<std::string> names;
  names.reserve(edges_.size());
  for (const Edge& edge : edges_) names.push_back(NameAt(setup_.route, edge.sender.target()));
  throw InvalidArgument(fmt::format("{} is not among this stage's receivers, which are {}",
                                    base::Quote(to), fmt::join(names, ", ")));
}

void Outputs::SendToEach(const std::vector<EdgeSender*>& edges,
                         const internal::HeldTensors& tensors, const std::string& meta) {
  if (edges.size() > 1) tensors.Share();
  for (EdgeSender* const edge : edges) edge->Send(tensors, meta);
}

void Outputs::Send(TensorList tensors, const std::string& meta, const std::string& to,
                   std::function<void()> on_wait) {
  const std::vector<EdgeSender*> edges = Choose(to, [&](const std::string& name) {
    return std::ranges::count(tensors, name, &TensorRef::name) > 0;
  });
  if (edges.size() == 1) return edges.front()->Send(tensors, meta, std::move(on_wait));
  if (edges.empty()) return;
  SendToEach(edges, {service_.endpoint(), tensors, edges.front()->Timeout(), std::move(on_wait)},
             meta);
}

void Outputs::Send(const internal::HeldTensors& tensors, const std::string& meta) {
  SendToEach(Choose("", [&](const std::string& name) { return tensors.contains(name); }), tensors,
             meta);
}

void Outputs::End() {
  for (Edge& edge : edges_) {
    const bool skips = !edge.is_used && !WhenOf(edge).empty();
    if (!edge.is_used) Say(edge, skips);
    skips ? edge.sender.Grant(0) : edge.sender.End();
  }
}

void Outputs::Drop() {
  for (Edge& edge : edges_) edge.sender.Drop();
}

void Outputs::Remind() const {
  for (const Edge& edge : edges_) {
    if (edge.sender.keeps()) Say(edge, false);
  }
}

}  // namespace tensorferry::pipeline
