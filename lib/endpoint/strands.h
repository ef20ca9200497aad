#pragma once

#include <functional>
#include <memory>
#include <string>

namespace tensorferry::internal {

// Runs what may block or take long, off the progress thread. Tasks with one key run in order, on a
// thread that exists while it has work. Tasks with different keys never wait for each other.
class Strands {
 public:
  Strands();

  // The task must not throw. Throws Exhausted, having queued nothing, if no thread can be started.
  void Post(const std::string& key, std::function<void()> task);

  // Waits for every task but the calling one and those behind it.
  void Finish();

 private:
  struct Shared;
  static void Run(Shared& shared, const std::string& key);

  std::shared_ptr<Shared> shared_;
};

}  // namespace tensorferry::internal
