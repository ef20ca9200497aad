#pragma once

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <functional>
#include <future>
#include <initializer_list>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "io/fd.h"
#include "support/child.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::testing {

// A string that a step can capture or return.
class Text {
 public:
  // NOLINTBEGIN(google-explicit-constructor): it stands in for a string.
  Text(const std::string& text) { text.copy(chars_.data(), chars_.size() - 1); }
  Text(const char* text = "") : Text(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string str() const { return chars_.data(); }

 private:
  std::array<char, 512> chars_{};
};

// Messages of the pattern, with the seeds first, first + 1 and so on. Each has its seed as its key.
struct Batch {
  std::uint64_t size = kMiB;
  std::uint64_t first = 0;
  std::uint64_t count = 1;
  Text request;
  std::optional<Duration> timeout;
};

// What a worker process keeps between steps.
struct Self {
  Endpoint* operator->() { return &endpoint.value(); }

  // Returns the last one's Delivery.
  Delivery Send(const Target& to, const Batch& batch);
  // Expects exactly these next, and returns them.
  std::vector<Message> Receive(const Batch& batch);

  std::optional<Endpoint> endpoint;
  std::vector<Message> held;

  // Of the step that runs in the background.
  std::future<void> task;
  std::atomic<bool> finishing{false};
  std::atomic<std::uint64_t> progress{0};
};

// Whether the message holds the pattern that its key names.
::testing::AssertionResult Intact(const Message& message);

// A real process with one endpoint, which a test drives step by step. The test's own process never
// has an endpoint or a second thread, so it can always fork.
//
// A step is a lambda that takes a Self&. Its bytes are copied to the worker, which has the same
// code at the same addresses, so it must capture by value, and nothing that points to data. What it
// returns comes back, an Error that it throws is thrown here, and a failed expectation fails the
// test. So does a worker's death, unless the test asked for it.
class Worker {
 public:
  struct Place {
    std::function<void()> prepare;  // Runs in the worker before its endpoint starts.
    bool as_pid_one = false;        // In a PID namespace of its own.
  };

  // Throws what the endpoint's constructor throws.
  Worker(const std::string& name, const Config& config) : Worker(name, config, Place()) {}
  Worker(std::string name, const Config& config, const Place& place);
  // Kills it, and prints its log if the test has failed.
  ~Worker();

  const Text& address() const { return address_; }
  pid_t pid() const { return child_->pid(); }

  template <typename Step>
  auto Run(const Step& step) {
    using Result = decltype(step(std::declval<Self&>()));
    if constexpr (std::is_void_v<Result>) {
      Run([step](Self& self) { return step(self), true; });
    } else {
      const Thunk thunk = [](Self& self, const std::string& closure) {
        return ToBytes(FromBytes<Step>(closure)(self));
      };
      return FromBytes<Result>(Call(thunk, ToBytes(step)));
    }
  }

  // Runs a step in the background, until it returns. Other steps can run meanwhile.
  template <typename Step>
  void Start(const Step& step) {
    Run([step](Self& self) {
      self.finishing = false;
      self.task = std::async(std::launch::async, step, std::ref(self));
    });
  }
  // Sets `finishing`, and waits for that step. Returns its `progress`.
  std::uint64_t Finish();
  // Waits until that step's `progress` has risen by `more`.
  ::testing::AssertionResult Progresses(std::uint64_t more = 1);

  // Sends, without waiting for delivery.
  void Send(const Text& to, const Batch& batch = {});
  // Sends and flushes.
  void Deliver(const Text& to, const Batch& batch = {});
  // Each expects the batch next, and returns the path of its last message.
  Path Receive(const Batch& batch = {});
  Path Hold(const Batch& batch = {});
  // Expects each of the batch next, or else a gap in its place. Returns how many were gaps.
  std::uint64_t ReceiveOrMiss(const Batch& batch);
  // Expects all that it holds to be intact, and lets go of it.
  void Release();
  void Flush(std::optional<Duration> timeout = {});

  // A metric, summed over its labels or for one label's value.
  double Stat(const Text& metric, const Text& label = {});
  ::testing::AssertionResult Reaches(const Text& metric, double value, const Text& label = {});
  // How many lines of its log hold every one of `parts`.
  int Logged(std::initializer_list<std::string_view> parts) const;

  // SIGSTOP, SIGCONT and any signal that ends it. Stop and Kill wait for the effect.
  void Stop();
  void Continue();
  void Kill(int signal = SIGKILL);
  // Has it destroy its endpoint and exit, as a return from main would.
  void Exit();

 private:
  using Thunk = std::string (*)(Self& self, const std::string& closure);

  template <typename T>
  static std::string ToBytes(const T& value) {
    static_assert(std::is_trivially_copy_constructible_v<T>, "use Text for a string");
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }

  template <typename T>
  static T FromBytes(const std::string& bytes) {
    alignas(T) std::array<char, sizeof(T)> room{};
    bytes.copy(room.data(), room.size());
    return *std::launder(reinterpret_cast<const T*>(room.data()));
  }

  static void Serve(int socket, const std::function<std::string(Self&)>& start);
  std::string Call(Thunk thunk, const std::string& closure);
  std::string AwaitReply();
  std::string Log() const;

  std::string name_;
  io::Fd log_;
  io::Fd socket_;
  std::optional<Child> child_;
  Text address_;
};

}  // namespace tensorferry::testing
