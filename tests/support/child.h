#pragma once

#include <sys/types.h>

#include <functional>

namespace tensorferry::testing {

// A forked process. It is killed at the end of the scope, or when the thread that made it dies.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // 0 once Wait has seen it end.
  pid_t pid() const { return pid_; }
  void Signal(int number) const;

  // Waits until it ends or stops, and returns the status. 0: it ended with every expectation met.
  int Wait();

 private:
  pid_t pid_;
};

// Gives `body` fresh process-wide state, and contains what it changes.
void InChild(const std::function<void()>& body);

// Runs `body` in a forked child. Returns its result, or the negated signal that ended it.
int ExitCodeOfChild(const std::function<int()>& body);

// Throws std::system_error with errno, unless `succeeded`.
void RequireCall(bool succeeded, const char* what);

}  // namespace tensorferry::testing
