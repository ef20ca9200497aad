#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/sink.h>

#include <array>
#include <memory>
#include <string>

#include "base/fork.h"
#include "base/mutex.h"
#include "base/stderr_writer.h"
#include "base/text.h"

namespace tensorferry {
namespace {

std::atomic<LogLevel> least_level{LogLevel::kInfo};
std::atomic<LogFormat> line_format{LogFormat::kText};

// Replaced under Output::mutex. It is outside Output so that a forked child keeps it.
std::atomic<LogSink*> user_sink{nullptr};

// spdlog's own stderr sinks block, and share a mutex that a fork could leave locked.
class StderrSink final : public spdlog::sinks::sink {
 public:
  void log(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    base::WriteToStderr({line.data(), line.size()});
  }
  void flush() override {}
  void set_pattern(const std::string& pattern) override {
    formatter_ =
        std::make_unique<spdlog::pattern_formatter>(pattern, spdlog::pattern_time_type::utc);
  }
  void set_formatter(std::unique_ptr<spdlog::formatter> formatter) override {
    formatter_ = std::move(formatter);
  }

 private:
  std::unique_ptr<spdlog::formatter> formatter_;
};

spdlog::logger MakeLogger(const std::string& pattern) {
  auto sink = std::make_shared<StderrSink>();
  sink->set_pattern(pattern);
  spdlog::logger logger("tensorferry", std::move(sink));
  logger.set_level(spdlog::level::trace);
  return logger;
}

struct Output {
  base::Mutex mutex;
  std::atomic<std::uint64_t> dropped_by_sink{0};
  spdlog::logger text TF_GUARDED_BY(mutex) =
      MakeLogger("%Y-%m-%dT%H:%M:%S.%eZ %l tensorferry[%P]: %v");
  spdlog::logger json TF_GUARDED_BY(mutex) =
      MakeLogger(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","pid":%P,"message":"%v"})");
};

// In printable text, only these two characters are special to JSON.
std::string JsonEscape(std::string_view printable) {
  std::string out;
  for (const char c : printable) {
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out;
}

}  // namespace

void SetLogLevel(LogLevel level) { least_level = level; }

void SetLogFormat(LogFormat format) { line_format = format; }

void SetLogSink(LogSink sink) {
  auto fresh = sink ? std::make_unique<LogSink>(std::move(sink)) : nullptr;
  std::unique_ptr<LogSink> old;
  const base::MutexLock lock(base::PerProcess<Output>().mutex);
  old.reset(user_sink.exchange(fresh.release()));
}

bool base::LogEnabled(LogLevel level) { return level != LogLevel::kOff && level >= least_level; }

std::uint64_t base::DroppedLogLines() {
  return DroppedStderrLines() + PerProcess<Output>().dropped_by_sink;
}

void base::CountDroppedLogLine() { ++PerProcess<Output>().dropped_by_sink; }

void base::LogLine(LogLevel level, std::string_view message) {
  if (!LogEnabled(level)) return;
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  const auto spdlog_level = kLevels[static_cast<std::size_t>(level)];
  const std::string line = Printable(message);
  auto& output = PerProcess<Output>();
  const base::MutexLock lock(output.mutex);
  if (const LogSink* sink = user_sink.load()) {
    (*sink)(level, line);
  } else if (line_format == LogFormat::kJson) {
    output.json.log(spdlog_level, spdlog::string_view_t(JsonEscape(line)));
  } else {
    output.text.log(spdlog_level, spdlog::string_view_t(line));
  }
}

}  // namespace tensorferry
