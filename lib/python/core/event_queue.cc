#include "core/event_queue.h"

#include <fmt/core.h>

#include <memory>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "base/log.h"
#include "base/mutex.h"
#include "core/convert.h"
#include "core/event_fd.h"

#include "tensorferry/log.h"

namespace tensorferry::python {
namespace {

constexpr std::size_t kMaxWaitingLines = 4096;

struct PendingEvents {
  std::vector<PyObject*> dropped;
  std::vector<std::pair<PyObject*, std::optional<Error>>> calls;
  std::vector<std::pair<LogLevel, std::string>> lines;
  std::size_t lost_lines = 0;
};

class EventQueue {
 public:
  static EventQueue& Get() { return base::PerProcess<EventQueue>(); }

  // Readable while events are pending.
  int fileno() const { return readable_.fileno(); }

  // Calls `add` with the pending events, under the lock.
  template <typename Add>
  void Push(const Add& add) {
    const base::MutexLock lock(mutex_);
    add(events_);
    readable_.Signal();
  }

  PendingEvents TakeAll() {
    const base::MutexLock lock(mutex_);
    readable_.Clear();
    return std::exchange(events_, {});
  }

 private:
  base::Mutex mutex_;
  PendingEvents events_ TF_GUARDED_BY(mutex_);
  EventFd readable_;
};

void QueueLogLine(LogLevel level, std::string_view line) {
  EventQueue::Get().Push([&](PendingEvents& events) {
    if (events.lines.size() < kMaxWaitingLines) {
      events.lines.emplace_back(level, line);
    } else {
      ++events.lost_lines;
      base::CountDroppedLogLine();
    }
  });
}

// Dropping a reference can run any Python code, so the caller gets the references and drops them.
nb::tuple TakeEvents() {
  PendingEvents events = EventQueue::Get().TakeAll();
  nb::list dropped;
  nb::list calls;
  nb::list lines;
  for (PyObject* object : events.dropped) dropped.append(nb::steal(object));
  for (const auto& [callback, failure] : events.calls) {
    calls.append(nb::make_tuple(nb::steal(callback), failure ? ToPython(*failure) : nb::none()));
  }
  if (events.lost_lines > 0) {
    events.lines.emplace_back(
        LogLevel::kWarning,
        fmt::format("{} more lines came faster than Python took them", events.lost_lines));
  }
  for (const auto& [level, line] : events.lines) {
    lines.append(nb::make_tuple(static_cast<int>(level), Str(line)));
  }
  return nb::make_tuple(lines, dropped, calls);
}

}  // namespace

ObjectRef::~ObjectRef() {
  if (object_ != nullptr)
    EventQueue::Get().Push([&](PendingEvents& events) { events.dropped.push_back(object_); });
}

std::function<void(const std::optional<Error>&)> QueuedCallback(nb::object callback) {
  return [reference = std::make_shared<ObjectRef>(std::move(callback))](
             const std::optional<Error>& failure) {
    EventQueue::Get().Push(
        [&](PendingEvents& events) { events.calls.emplace_back(reference->Release(), failure); });
  };
}

void BindEventQueue(nb::module_& module) {
  SetLogSink(QueueLogLine);
  module.def("event_queue_fileno", [] { return EventQueue::Get().fileno(); });
  module.def("take_events", TakeEvents);
  module.def("count_dropped_log_line", base::CountDroppedLogLine);
}

}  // namespace tensorferry::python
