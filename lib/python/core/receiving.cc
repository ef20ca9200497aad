// The calls that wait for a message. Threads and asyncio drive the same internal::MessageWait.

#include "endpoint/receive/receiving.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/mutex.h"
#include "core/convert.h"
#include "core/event_fd.h"
#include "core/gil.h"
#include "core/owned_endpoint.h"
#include "core/tensor_arguments.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"
#include "endpoint/tickets/ticket_call.h"

namespace tensorferry::python {
namespace {

using internal::Engine;
using internal::MessageWait;
using internal::ReceiveContext;
using Bounds = std::tuple<std::optional<std::int64_t>, std::optional<std::int64_t>>;
// Each tensor's name, and bounds for one or more of its axes.
using Selections = std::vector<std::tuple<nb::object, std::vector<Bounds>>>;

Engine& EngineOf(OwnedEndpoint& endpoint) { return *internal::Access::EngineOf(*endpoint); }

// The waits of one event loop that have been woken. It is readable while there is any.
class WakeQueue {
 public:
  int fileno() const { return event_.fileno(); }

  void Push(std::uint64_t token) {
    const base::MutexLock lock(mutex_);
    tokens_.push_back(token);
    if (tokens_.size() == 1) event_.Signal();
  }

  std::vector<std::uint64_t> TakeAll() {
    const base::MutexLock lock(mutex_);
    event_.Clear();
    return std::exchange(tokens_, {});
  }

 private:
  EventFd event_;
  base::Mutex mutex_;
  std::vector<std::uint64_t> tokens_ TF_GUARDED_BY(mutex_);
};

// Runs `step` of `wait`, and returns its message or None. Python would drop the result of a call
// during which a signal came, so the handlers run here, while a message or gap can still be put
// back.
template <typename Wait, typename Step>
nb::object Drive(Engine& engine, Wait& wait, const Step& step, nb::handle check = Py_None) {
  std::optional<Message> message;
  try {
    // To get the GIL back can take milliseconds, so a receive keeps it for a message that is there.
    if constexpr (std::is_same_v<Wait, internal::RecvWait>)
      message = engine.Counted([&] { return wait.TakeIfQuick(); });
    if (!message) {
      message = WithoutGil(
          [&] { return engine.Counted([&]() -> std::optional<Message> { return step(); }); },
          check);
    }
    if (!message) return nb::none();
  } catch (const Error&) {
    if (PyErr_CheckSignals() == 0) throw;
  }
  if (message && PyErr_CheckSignals() == 0) return Wrap(std::move(*message));
  wait.PutBack();
  throw nb::python_error();
}

RecvOptions ToRecvOptions(nb::handle request_id, nb::handle key, nb::handle sender,
                          nb::handle timeout) {
  RecvOptions options{OptionalText(request_id, "request_id"), OptionalText(key, "key"),
                      std::nullopt, Seconds(timeout)};
  if (!sender.is_none()) options.sender = ToTarget(sender, "sender");
  return options;
}

base::Time DeadlineOf(const ReceiveContext& context, const RecvOptions& options) {
  return options.timeout ? context.state.Deadline(options.timeout) : base::kNever;
}

// By key if there is one, and then `source` is its owner. Otherwise `source` is the ticket.
std::unique_ptr<internal::TicketCall> NewCall(ReceiveContext& context, nb::handle source,
                                              nb::handle key, const Selections& select,
                                              bool at_once) {
  protocol::TicketRequest request{.at_once = at_once};
  for (const auto& [name, axes] : select) {
    const auto& [first_row, end_row] = axes.at(0);
    request.select.push_back({Text(name, "a tensor's name"), first_row, end_row});
    for (const auto& [begin, end] : std::span(axes).subspan(1))
      request.select.back().inner.push_back({begin, end});
  }
  if (key.is_none() && !at_once) {
    const std::string ticket = Bytes(source, "without a key, the ticket");
    return std::make_unique<internal::TicketCall>(context, std::string_view(ticket),
                                                  std::move(request));
  }
  request.key = Text(key, "key");
  return std::make_unique<internal::TicketCall>(context, ToTarget(source, "with a key, the owner"),
                                                std::move(request));
}

// A get, and the targets that it may have.
struct GetCall {
  GetCall(Engine& engine, nb::handle source, nb::handle key, const Selections& select,
          nb::handle into, nb::handle stream, bool at_once = false)
      : call(NewCall(engine.receiving(), source, key, select, at_once)) {
    if (into.is_none()) return;
    std::vector<TensorOut> targets = arguments.emplace(stream).Targets(into);
    WithoutGil([&] { call->SetTargets(std::move(targets), engine.copier()); });
  }

  std::optional<TensorArguments> arguments;
  std::unique_ptr<internal::TicketCall> call;
};

nb::object Recv(OwnedEndpoint& self, nb::handle request_id, nb::handle key, nb::handle sender,
                nb::handle timeout, bool must_have) {
  const RecvOptions options = ToRecvOptions(request_id, key, sender, timeout);
  Engine& engine = EngineOf(self);
  ReceiveContext& context = engine.receiving();
  internal::RecvWait wait(context, options, must_have && !options.timeout);
  if (must_have)
    return Drive(engine, wait, [&] { return wait.Await(DeadlineOf(context, options)); });
  return Drive(engine, wait, [&] {
    return wait.Poll(context.state.Deadline(options.timeout.value_or(Duration::zero())));
  });
}

nb::object Get(OwnedEndpoint& self, nb::handle source, nb::handle key, const Selections& select,
               nb::handle into, nb::handle stream, nb::handle timeout, nb::handle check) {
  Engine& engine = EngineOf(self);
  const base::Time deadline = engine.receiving().state.Deadline(Seconds(timeout));
  const GetCall get(engine, source, key, select, into, stream);
  return Drive(
      engine, *get.call, [&] { return get.call->AwaitTensors(deadline); }, check);
}

nb::object TryGet(OwnedEndpoint& self, nb::handle owner, nb::handle key, const Selections& select,
                  nb::handle into, nb::handle stream, nb::handle timeout) {
  Engine& engine = EngineOf(self);
  const base::Time deadline = engine.receiving().state.Deadline(Seconds(timeout));
  const GetCall get(engine, owner, key, select, into, stream, true);
  return Drive(engine, *get.call, [&] { return get.call->AwaitIfPut(deadline); });
}

// A receive or a get that an event loop polls.
class PolledWait final : private internal::Waiter {
 public:
  PolledWait(OwnedEndpoint& endpoint, nb::handle request_id, nb::handle key, nb::handle sender,
             nb::handle timeout)
      : endpoint_(nb::find(endpoint)),
        engine_(EngineOf(endpoint)),
        options_(std::make_unique<RecvOptions>(ToRecvOptions(request_id, key, sender, timeout))),
        deadline_(DeadlineOf(engine_.receiving(), *options_)),
        recv_(std::in_place, engine_.receiving(), *options_, !options_->timeout),
        wait_(&*recv_) {}

  PolledWait(OwnedEndpoint& endpoint, nb::handle source, nb::handle key, const Selections& select,
             nb::handle into, nb::handle stream, nb::handle timeout)
      : endpoint_(nb::find(endpoint)),
        engine_(EngineOf(endpoint)),
        deadline_(engine_.receiving().state.Deadline(Seconds(timeout))),
        get_(std::in_place, engine_, source, key, select, into, stream),
        wait_(get_->call.get()) {}

  ~PolledWait() override { End(); }

  // From now on, a Poll that finds nothing has `token` put in `queue` when another may.
  void WakeThrough(WakeQueue& queue, std::uint64_t token) {
    if (wait_ == nullptr || queue_ != nullptr)
      throw InvalidArgument("this wait has ended, or has a queue");
    queue_owner_ = nb::find(queue);
    queue_ = &queue;
    token_ = token;
    wait_->SetWaiter(this);
  }

  // The message, or None. Past its deadline, raises Timeout instead.
  nb::object Poll() {
    if (wait_ == nullptr) throw InvalidArgument("this wait has ended");
    return Drive(engine_, *wait_, [&]() -> std::optional<Message> {
      const base::Time now = base::Clock::now();
      return now < deadline_ ? wait_->Poll(now) : wait_->Await(now);
    });
  }

  // For a get with targets, once Poll has given `message`: copies to them, and returns the rest.
  nb::object Land(nb::handle message) {
    if (!get_) throw InvalidArgument("this wait has ended");
    const Message whole = Unwrap(message);
    is_landing_ = true;
    const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> landing(
        &is_landing_, [](std::atomic<bool>* flag) {
          *flag = false;
          flag->notify_all();
        });
    return Drive(engine_, *wait_, [&] { return get_->call->Land(whole, deadline_); });
  }

  void PutBack() {
    AwaitLanding();
    if (wait_ != nullptr) wait_->PutBack();
  }

  double SecondsToNextPoll() const {
    const Duration longest = wait_ != nullptr && wait_->is_dialling() ? std::chrono::seconds(4)
                                                                      : std::chrono::seconds(3600);
    return base::Seconds(std::min<Duration>(deadline_ - base::Clock::now(), longest));
  }

  void End() {
    AwaitLanding();
    if (wait_ != nullptr && !fork_stamp_.inherited()) wait_->SetWaiter(nullptr);
    wait_ = nullptr;
    recv_.reset();
    get_.reset();
  }

 private:
  void OnWake() noexcept override { queue_->Push(token_); }

  // Land runs on another thread. It begins under the GIL, so none can begin while we hold that.
  void AwaitLanding() {
    while (is_landing_ && !fork_stamp_.inherited()) {
      const GilRelease unlocked(Py_None);
      is_landing_.wait(true);
    }
  }

  nb::object endpoint_;
  Engine& engine_;
  std::unique_ptr<RecvOptions> options_;
  base::Time deadline_;
  std::optional<internal::RecvWait> recv_;
  std::optional<GetCall> get_;
  MessageWait* wait_;  // One of those two, until it has ended.
  nb::object queue_owner_;
  WakeQueue* queue_ = nullptr;
  std::uint64_t token_ = 0;
  std::atomic<bool> is_landing_{false};
  base::ForkStamp fork_stamp_;
};

}  // namespace

void BindReceiving(nb::module_& module, nb::class_<OwnedEndpoint>& endpoint) {
  const auto any = nb::arg().none();
  endpoint.def("recv", Recv, any, any, any, any, any)
      .def("get", Get, any, any, any, any, any, any, any)
      .def("try_get", TryGet, any, any, any, any, any, any)
      .def(
          "begin_recv",
          [](OwnedEndpoint& self, nb::handle request_id, nb::handle key, nb::handle sender,
             nb::handle timeout) { return new PolledWait(self, request_id, key, sender, timeout); },
          any, any, any, any)
      .def(
          "begin_get",
          [](OwnedEndpoint& self, nb::handle source, nb::handle key, const Selections& select,
             nb::handle into, nb::handle stream, nb::handle timeout) {
            return new PolledWait(self, source, key, select, into, stream, timeout);
          },
          any, any, any, any, any, any);
  nb::class_<PolledWait>(module, "PolledWait")
      .def("wake_through", &PolledWait::WakeThrough)
      .def("poll", &PolledWait::Poll)
      .def("land", &PolledWait::Land)
      .def("put_back", &PolledWait::PutBack)
      .def("seconds_to_next_poll", &PolledWait::SecondsToNextPoll)
      .def("close", &PolledWait::End);
  nb::class_<WakeQueue>(module, "WakeQueue")
      .def(nb::init<>())
      .def("fileno", &WakeQueue::fileno)
      .def("take_all", &WakeQueue::TakeAll);
}

}  // namespace tensorferry::python
