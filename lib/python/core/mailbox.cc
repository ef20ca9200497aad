#include "core/mailbox.h"

#include <fmt/core.h>

#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/log.h"
#include "core/convert.h"
#include "core/event_fd.h"

#include "tensorferry/log.h"

namespace tensorferry::python {
namespace {

constexpr std::size_t kMaxWaitingLines = 4096;

struct Mail {
  std::vector<PyObject*> dropped;
  std::vector<std::pair<PyObject*, std::optional<Error>>> calls;
  std::vector<std::pair<LogLevel, std::string>> lines;
  std::size_t lost_lines = 0;
};

struct Mailbox {
  template <typename Add>
  static void Post(const Add& add) {
    auto& box = base::PerProcess<Mailbox>();
    const std::lock_guard lock(box.mutex);
    add(box.mail);
    box.event.Signal();
  }

  std::mutex mutex;
  Mail mail;
  EventFd event;
};

void PostLine(LogLevel level, std::string_view line) {
  Mailbox::Post([&](Mail& mail) {
    if (mail.lines.size() < kMaxWaitingLines) {
      mail.lines.emplace_back(level, line);
    } else {
      ++mail.lost_lines;
      base::CountDroppedLogLine();
    }
  });
}

// Python drops the references itself, since that can run any code.
nb::tuple Collect() {
  Mail mail;
  {
    auto& box = base::PerProcess<Mailbox>();
    const std::lock_guard lock(box.mutex);
    std::swap(mail, box.mail);
    box.event.Clear();
  }
  nb::list dropped;
  nb::list calls;
  nb::list lines;
  for (PyObject* object : mail.dropped) dropped.append(nb::steal(object));
  for (const auto& [callback, failure] : mail.calls) {
    calls.append(nb::make_tuple(nb::steal(callback), failure ? ToPython(*failure) : nb::none()));
  }
  if (mail.lost_lines > 0) {
    mail.lines.emplace_back(
        LogLevel::kWarning,
        fmt::format("{} more lines came faster than Python took them", mail.lost_lines));
  }
  for (const auto& [level, line] : mail.lines) {
    lines.append(nb::make_tuple(static_cast<int>(level), Str(line)));
  }
  return nb::make_tuple(lines, dropped, calls);
}

}  // namespace

Held::~Held() {
  if (object_ != nullptr) Mailbox::Post([&](Mail& mail) { mail.dropped.push_back(object_); });
}

std::function<void(const std::optional<Error>&)> Posting(nb::object callback) {
  return [held = std::make_shared<Held>(std::move(callback))](const std::optional<Error>& failure) {
    Mailbox::Post([&](Mail& mail) { mail.calls.emplace_back(held->Take(), failure); });
  };
}

void BindMailbox(nb::module_& module) {
  SetLogSink(PostLine);
  module.def("mailbox_fileno", [] { return base::PerProcess<Mailbox>().event.fileno(); });
  module.def("collect_mail", Collect);
  module.def("count_dropped_log_line", base::CountDroppedLogLine);
}

}  // namespace tensorferry::python
