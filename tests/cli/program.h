#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "cli/fixtures.h"
#include "support/sandbox.h"

namespace tensorferry::testing {

// A running program, whose output goes to files. Destroying it kills it.
class Program {
 public:
  struct Launch {
    Strings arguments;                             // The first is looked up in PATH.
    std::map<std::string, std::string> variables;  // In place of all TENSORFERRY_* ones.
    std::string directory = ".";
    std::string input = "/dev/null";
    std::string terminal;  // If set, standard error goes here.
  };

  explicit Program(const Launch& launch);
  ~Program();
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  pid_t pid() const { return pid_; }
  std::string out() const { return ReadFile(files_.path() + "/out"); }
  std::string err() const { return ReadFile(files_.path() + "/err"); }

  // Waits for a line of standard output that starts with `prefix`, and returns the rest of it.
  // Throws if the program ends first.
  std::string AwaitLine(const std::string& prefix);

  void Signal(int signal) const;

  // Waits for the end. Death by a signal is the negative of its number.
  ::testing::AssertionResult Exits(int expected);

 private:
  bool Ended();

  TempDir files_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

// Runs `tensorferry` on a node of its own, in an empty directory.
class ProgramTest : public ::testing::Test {
 protected:
  using Running = std::unique_ptr<Program>;

  ProgramTest();

  Running Start(Strings arguments) const;
  // Starts `recv decode --out out` with these too, and waits until it is ready.
  Running StartReceiver(const Strings& more = {}) const;
  // Runs to the end, which must have this status. Returns standard output, then standard error.
  std::string Output(int status, const Strings& arguments) const;

  std::string PathOf(const std::string& name) const { return work_.path() + "/" + name; }
  void Write(const std::string& name, std::string_view bytes) const {
    WriteFile(PathOf(name), bytes);
  }
  std::string Received(int number) const;

  Sandbox node_;
  TempDir work_;
  Program::Launch launch_;
};

}  // namespace tensorferry::testing
