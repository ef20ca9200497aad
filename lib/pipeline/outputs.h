#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "pipeline/edge.h"

namespace tensorferry::pipeline {

// The edges that leave one hop of a request, and which of them each message takes. Thread-safe, but
// for one Send or End at a time.
class Outputs {
 public:
  // Tells the gateway of an edge's first message, or of its end.
  using Announce = std::function<void(const pb::Reach&)>;

  // `source` is the hop's position in the route.
  Outputs(Service& service, EdgeSetup setup, std::uint32_t source, Announce announce);

  const EdgeSetup& setup() const { return setup_; }
  // Null if that edge does not leave here.
  EdgeSender* Find(std::uint32_t edge);
  bool reaches_client() const;
  // Each of these is true, or highest, for any edge.
  bool keeps() const;
  bool is_blocked() const;
  std::int64_t unread() const;

  // To every receiver whose `when` it fits, or only to the one named `to`. However many there are,
  // the tensors are staged once. Throws as EdgeSender::Send does.
  void Send(TensorList tensors, const std::string& meta, const std::string& to,
            std::function<void()> on_wait);
  void Send(const internal::HeldTensors& tensors, const std::string& meta);
  void End();
  void Drop();
  // Announces again the edges that still keep their messages. Call it only after End.
  void Remind() const;

 private:
  struct Edge {
    Edge(Service& service, const EdgeSetup& setup, std::uint32_t index)
        : sender(service, setup, index) {}

    EdgeSender sender;
    bool is_used = false;
  };

  const google::protobuf::RepeatedPtrField<std::string>& WhenOf(const Edge& edge) const;
  void Say(const Edge& edge, bool skips) const;
  // Announces the edges that it returns.
  std::vector<EdgeSender*> Choose(const std::string& to,
                                  const std::function<bool(const std::string&)>& has_tensor);
  static void SendToEach(const std::vector<EdgeSender*>& edges,
                         const internal::HeldTensors& tensors, const std::string& meta);

  Service& service_;
  const EdgeSetup setup_;
  const Announce announce_;
  std::deque<Edge> edges_;
};

}  // namespace tensorferry::pipeline
