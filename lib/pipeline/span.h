#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/mutex.h"
#include "pipeline/service.h"

namespace tensorferry::pipeline {

// By W3C Trace Context, which says to ignore a malformed header.
bool IsTraceparent(std::string_view text);
std::uint64_t NanosecondsSince1970();

// One process's part in a traced request, with a child for each thing that it does. It begins when
// it is made. Thread-safe.
class Span {
 public:
  // Without a valid `parent`, it begins a trace.
  explicit Span(const std::string& parent);

  // Names it as the parent.
  std::string traceparent() const;

  // Of a long stream only the first are kept, and the rest counted.
  void AddChild(const std::string& name, base::Time start, base::Time end = base::Clock::now());
  void AddTransfer(const pb::Data& data, const Message& message, const std::string& source);

  // It lasts until now, or until the end of a child that is added later.
  void NoteEnd();
  pb::Spans Report(const std::string& name, Code code,
                   const std::map<std::string, std::string>& texts);

 private:
  // Null if there are enough of that name.
  pb::Spans::Span* Add(const std::string& name, std::uint64_t start, std::uint64_t end)
      TF_REQUIRES(mutex_);
  std::uint64_t WallTime(base::Time time) const;

  const base::Time began_ = base::Clock::now();
  const std::uint64_t began_since_1970_ = NanosecondsSince1970();
  mutable base::Mutex mutex_;
  pb::Spans spans_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::pipeline
