#pragma once

#include <any>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "pipeline/link.h"

namespace tensorferry::pipeline {

// One request at one worker. Thread-safe, apart from `state`.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // A call for the handler: a message, or with none the end.
  struct Item {
    std::optional<Message> message;
    base::Time arrived;
  };

  // From the request's first Data. Throws Corrupt.
  static std::shared_ptr<Job> Start(std::shared_ptr<Service> service, std::string stage,
                                    const std::string& request, const pb::Data& data);

  const std::string& id() const { return outlet_->setup().request; }
  const pb::Route& route() const { return outlet_->setup().route; }
  const pb::Party& gateway() const { return outlet_->setup().gateway; }
  base::Time deadline() const { return outlet_->setup().deadline; }

  void Receive(const pb::Data& data, const Message& message);
  void Grant(std::uint64_t bytes);
  // Ends it, unless it has ended, and tells the gateway.
  void Fail(const Failure& failure);
  // Ends it at the gateway's word.
  void Cancel();

  // Nothing once it has ended.
  std::optional<Item> Take();
  struct Backlog {
    std::size_t items = 0;
    bool only_the_end = false;
  };
  Backlog backlog() const;
  // Unset until it has ended.
  std::optional<Code> outcome() const;
  bool WaitUntilEnded(base::Time until) const;

  // For the handler's calls.
  void Emit(TensorList tensors, const std::string& meta);
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype);
  // After the handler has had the end.
  void Finish();
  std::any state;

 private:
  Job(std::shared_ptr<Service> service, std::string stage)
      : service_(std::move(service)), stage_(std::move(stage)) {}

  bool End(Code code);
  void RequireOpen() const;
  void Forward(const std::function<void()>& send);

  const std::shared_ptr<Service> service_;
  const std::string stage_;
  // Held for the whole of a send, which numbers its message and may choose the next replica. It is
  // taken before `mutex_`.
  std::mutex send_mutex_;
  std::optional<Outlet> outlet_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Inlet inlet_;
  std::deque<Item> queue_;
  std::int64_t unacknowledged_ = 0;  // Credit can arrive before its send has returned.
  std::optional<Code> outcome_;
  std::atomic<bool> has_had_end_{false};
};

// Logs a failure at this stage, and tells the gateway.
void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const Failure& failure);

}  // namespace tensorferry::pipeline
