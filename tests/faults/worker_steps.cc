// The steps that most tests need.

#include <fmt/core.h>

#include <sstream>

#include "faults/worker.h"
#include "support/pattern.h"
#include "support/sandbox.h"

namespace tensorferry::testing {
namespace {

constexpr Duration kLongestReceive = std::chrono::seconds(30);

double LabelledValue(const std::string& page, const std::string& metric, const std::string& label) {
  std::istringstream lines(page);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("tensorferry_" + metric + '{') &&
        line.find("=\"" + label + '"') != std::string::npos) {
      return std::stod(line.substr(line.rfind(' ')));
    }
  }
  return 0;
}

}  // namespace

Delivery Self::Send(const Target& to, const Batch& batch) {
  std::optional<Delivery> last;
  for (std::uint64_t seed = batch.first; seed < batch.first + batch.count; ++seed) {
    last = endpoint->Send(
        to, {PatternTensor(batch.size, seed)},
        {.request_id = batch.request.str(), .key = std::to_string(seed), .timeout = batch.timeout});
  }
  return last.value();
}

std::vector<Message> Self::Receive(const Batch& batch) {
  RecvOptions options{.timeout = batch.timeout.value_or(kLongestReceive)};
  if (!batch.request.str().empty()) options.request_id = batch.request.str();
  std::vector<Message> messages;
  for (std::uint64_t seed = batch.first; seed < batch.first + batch.count; ++seed) {
    const Message& message = messages.emplace_back(endpoint->Recv(options));
    EXPECT_TRUE(HasPattern(message["x"].bytes(), batch.size, seed)) << "key " << message.key();
  }
  return messages;
}

::testing::AssertionResult Intact(const Message& message) {
  return HasPattern(message["x"].bytes(), message.nbytes(), std::stoull(message.key()));
}

std::uint64_t Worker::Finish() {
  return Run([](Self& self) {
    self.finishing = true;
    self.task.get();
    return self.progress.exchange(0);
  });
}

::testing::AssertionResult Worker::Progresses(std::uint64_t more) {
  return ::testing::AssertionResult(Run([more](Self& self) {
    const std::uint64_t goal = self.progress + more;
    const auto has_ended = [&] {
      return self.task.wait_for(Duration(0)) == std::future_status::ready;
    };
    Eventually([&] { return self.progress >= goal || has_ended(); });
    if (self.progress < goal && has_ended()) self.task.get();  // To throw what ended it.
    return self.progress >= goal;
  }));
}

void Worker::Send(const Text& to, const Batch& batch) {
  Run([=](Self& self) { self.Send(to.str(), batch); });
}

void Worker::Deliver(const Text& to, const Batch& batch) {
  Send(to, batch);
  Flush();
}

void Worker::Flush(std::optional<Duration> timeout) {
  Run([timeout](Self& self) { self->Flush(timeout); });
}

Path Worker::Receive(const Batch& batch) {
  return Run([=](Self& self) {
    Batch one = batch;
    one.count = 1;
    for (; one.first + 1 < batch.first + batch.count; ++one.first) self.Receive(one);
    return self.Receive(one).back().path();
  });
}

Path Worker::Hold(const Batch& batch) {
  return Run([=](Self& self) {
    for (const Message& message : self.Receive(batch)) self.held.push_back(message);
    return self.held.back().path();
  });
}

std::uint64_t Worker::ReceiveOrMiss(const Batch& batch) {
  std::uint64_t gaps = 0;
  Batch one = batch;
  for (one.count = 1; one.first < batch.first + batch.count; ++one.first) {
    try {
      Receive(one);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kExpired && error.code() != ErrorCode::kPeerLost) throw;
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, fmt::format("(key '{}')", one.first),
                          error.what());
      ++gaps;
    }
  }
  return gaps;
}

void Worker::Release() {
  Run([](Self& self) {
    for (const Message& message : self.held) EXPECT_TRUE(Intact(message));
    self.held.clear();
  });
}

double Worker::Stat(const Text& metric, const Text& label) {
  return Run([=](Self& self) {
    const double sum = self->stats().at(metric.str());
    return label.str().empty() ? sum
                               : LabelledValue(self->metrics_text(), metric.str(), label.str());
  });
}

::testing::AssertionResult Worker::Reaches(const Text& metric, double value, const Text& label) {
  double seen = 0;
  if (Eventually([&] { return (seen = Stat(metric, label)) == value; })) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << fmt::format("{} of {} stays at {}, not {}", metric.str(), name_, seen, value);
}

}  // namespace tensorferry::testing
