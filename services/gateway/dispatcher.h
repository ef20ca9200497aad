#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "gateway/roster.h"
#include "pipeline/link.h"

namespace tensorferry::gateway {

using pipeline::Code;
using pipeline::Failure;

// Sends requests into pipelines and follows them until they come out. Thread-safe.
class Dispatcher {
 public:
  class Exchange;

  Dispatcher(const pipeline::Spec& spec, pipeline::Service& service);
  // Closes the service.
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  bool IsReady(const pipeline::PipelineSpec& pipeline) const;

 private:
  void Handle(const pb::Envelope& envelope, const Message& message);
  Duration Tick();
  void Fail(const std::string& id, const Failure& failure);
  void TellToCancel(const pb::Party& party, const std::string& id);

  pipeline::Service& service_;
  const std::uint64_t salt_;
  pb::Party self_;

  mutable std::mutex mutex_;
  std::condition_variable roster_changed_;
  Roster roster_;
  std::map<std::string, Exchange*> exchanges_;
  std::uint64_t started_ = 0;

  std::thread thread_;
};

// One request's passage, for one thread at a time. Its calls throw Failure, and their waits end
// with a base::Interrupt. Destroying it before the end cancels the request everywhere.
class Dispatcher::Exchange {
 public:
  // Chooses the route, waiting a while for a stage that has no ready replica. `about` has all but
  // the hops.
  Exchange(Dispatcher& dispatcher, const pipeline::PipelineSpec& pipeline, pb::Route about,
           base::Time deadline);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // The request's one input.
  void Send(TensorList tensors, const std::string& meta);
  // The next output, or nothing after the last.
  std::optional<Message> Next();

 private:
  friend class Dispatcher;

  struct Hop {
    pb::Party replica;      // The first choice, until it is known to hold the request.
    bool holds = false;     // It has been sent the request.
    bool complete = false;  // The next hop has all that it had to send.
  };

  // With the dispatcher's lock.
  void Handle(const pb::Envelope& envelope, const Message& message);
  void OnPassed(std::size_t position, const pb::Party& replica);
  void OnComplete(std::size_t position);
  void Fail(const Failure& failure);
  void OnFailure(const Failure& failure);
  void Check(const std::set<std::uint64_t>& live);
  bool Needs(std::uint64_t instance) const;
  void CancelEverywhere();

  const std::string& id() const { return outlet_->setup().request; }

  Dispatcher& dispatcher_;
  std::optional<pipeline::Outlet> outlet_;
  pipeline::Inlet inlet_;
  std::condition_variable changed_;
  std::vector<Hop> hops_;
  std::deque<Message> outputs_;
  std::optional<Failure> failure_;
  base::Time fail_at_ = base::kNever;
  bool ended_ = false;  // Well or badly. Outputs may still be waiting.
};

}  // namespace tensorferry::gateway
