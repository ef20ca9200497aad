#include "pipeline/span.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"

namespace tensorferry::pipeline {
namespace {

constexpr std::uint64_t kMostChildrenOfAName = 32;

// The version, the trace, the parent and the flags.
constexpr std::string_view kTraceparentForm =
    "00-00000000000000000000000000000000-0000000000000000-00";
std::string_view TraceIn(std::string_view traceparent) { return traceparent.substr(3, 32); }
std::string_view ParentIn(std::string_view traceparent) { return traceparent.substr(36, 16); }

}  // namespace

bool IsTraceparent(std::string_view text) {
  const auto fits = [](char c, char form) {
    return form == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  };
  return std::ranges::equal(text, kTraceparentForm, fits) &&
         TraceIn(text) != TraceIn(kTraceparentForm) && ParentIn(text) != ParentIn(kTraceparentForm);
}

std::uint64_t NanosecondsSince1970() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

Span::Span(const std::string& parent) {
  if (IsTraceparent(parent)) {
    spans_.set_trace(std::string(TraceIn(parent)));
    spans_.set_parent(std::string(ParentIn(parent)));
  } else {
    spans_.set_trace(fmt::format("{:016x}{:016x}", base::RandomId(), base::RandomId()));
  }
  pb::Spans::Span& own = *spans_.add_spans();
  own.set_id(base::RandomId());
  own.set_start(began_since_1970_);
  own.set_end(began_since_1970_);
}

std::string Span::traceparent() const {
  const base::MutexLock lock(mutex_);
  return fmt::format("00-{}-{:016x}-01", spans_.trace(), spans_.spans(0).id());
}

std::uint64_t Span::WallTime(base::Time time) const {
  return began_since_1970_ + (time - began_) / std::chrono::nanoseconds(1);
}

pb::Spans::Span* Span::Add(const std::string& name, std::uint64_t start, std::uint64_t end) {
  pb::Spans::Span& own = *spans_.mutable_spans(0);
  own.set_end(std::max(own.end(), end));
  if (++(*own.mutable_numbers())[name + ".count"] > kMostChildrenOfAName) return nullptr;
  start = std::min(start, end);  // Another node's clock may be ahead.
  own.set_start(std::min(own.start(), start));
  pb::Spans::Span* const child = spans_.add_spans();
  child->set_name(name);
  child->set_id(base::RandomId());
  child->set_start(start);
  child->set_end(end);
  return child;
}

void Span::AddChild(const std::string& name, base::Time start, base::Time end) {
  const base::MutexLock lock(mutex_);
  Add(name, WallTime(start), WallTime(end));
}

void Span::AddTransfer(const pb::Data& data, const Message& message, const std::string& source) {
  if (data.end()) return;
  const base::MutexLock lock(mutex_);
  pb::Spans::Span* const child = Add("transfer", data.sent(), WallTime(base::Clock::now()));
  if (child == nullptr) return;
  (*child->mutable_texts())["from"] = source;
  (*child->mutable_texts())["path"] = std::string(ToString(message.path()));
  (*child->mutable_numbers())["bytes"] = message.nbytes();
}

void Span::NoteEnd() {
  const base::MutexLock lock(mutex_);
  spans_.mutable_spans(0)->set_end(WallTime(base::Clock::now()));
}

pb::Spans Span::Report(const std::string& name, Code code,
                       const std::map<std::string, std::string>& texts) {
  const base::MutexLock lock(mutex_);
  pb::Spans::Span& own = *spans_.mutable_spans(0);
  own.set_name(name);
  own.mutable_texts()->insert(texts.begin(), texts.end());
  (*own.mutable_texts())["status"] = std::string(NameOf(code));
  if (code != Code::kOk && code != Code::kCancelled) own.set_error(std::string(NameOf(code)));
  return spans_;
}

}  // namespace tensorferry::pipeline
