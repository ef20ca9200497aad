#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "pipeline/edge.h"

namespace tensorferry::pipeline {

// The edges that lead into one stage of a request, as one queue. For one thread at a time.
class StageInputs {
 public:
  // One call of the handler. An item without a message stands for the request's end.
  struct Item {
    std::optional<Message> message;
    base::Time arrived;
  };
  // What a source is owed. The first, even of 0 bytes, says that the stage has started.
  struct Credit {
    Peer sender;
    std::uint32_t edge = 0;
    std::uint64_t bytes = 0;
    bool sender_has_ended = false;
  };

  StageInputs(const pb::Route& route, std::uint32_t position);

  // Accept and Take throw Failure.
  void Accept(const pb::Data& data, const Message& message);
  // Whether Take has something to do. That may be only to give credit.
  bool has_work() const;
  bool has_only_the_end() const { return queue_.empty() && open_edges_ == 0 && !is_end_taken_; }
  bool has_ended(std::uint32_t edge) const { return edges_.at(edge).has_ended; }
  std::size_t messages() const { return queue_.size(); }
  std::optional<Item> Take();
  std::vector<Credit> TakeCredits();
  void Clear();

 private:
  struct Edge {
    EdgeReceiver receiver;
    bool has_sent = false;
    bool has_ended = false;
    bool knows_of_start = false;
    std::uint64_t due = 0;
    bool is_ahead = false;  // Since the last Take, it has sent more while the join waits.
  };
  struct Queued {
    Message message;
    std::uint32_t edge = 0;
    base::Time arrived;
    bool is_read = false;
  };

  bool awaits_join() const;
  void Read(Queued& queued);
  Item TakeJoined();

  std::map<std::uint32_t, Edge> edges_;
  std::deque<Queued> queue_;
  std::size_t open_edges_ = 0;
  bool joins_;  // Until it has.
  std::uint64_t ahead_of_join_ = 0;
  bool has_started_ = false;
  bool is_end_taken_ = false;
};

}  // namespace tensorferry::pipeline
