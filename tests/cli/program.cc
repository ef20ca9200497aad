#include "cli/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

namespace tensorferry::testing {
namespace {

constexpr Duration kPatience = std::chrono::seconds(150);

std::vector<char*> Pointers(Strings& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Program::Program(const Launch& launch) {
  Strings variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const std::string name = variable.substr(0, variable.find('='));
    if (!name.starts_with("TENSORFERRY_") && !launch.variables.contains(name)) {
      variables.push_back(variable);
    }
  }
  for (const auto& [name, value] : launch.variables) {
    variables.push_back(fmt::format("{}={}", name, value));
  }
  const std::string out = files_.path() + "/out";
  const std::string err = launch.terminal.empty() ? files_.path() + "/err" : launch.terminal;
  constexpr int kWrite = O_WRONLY | O_CREAT | O_NOCTTY | O_APPEND;

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, launch.input.c_str(), O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), kWrite, 0600);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), kWrite, 0600);
  ::posix_spawn_file_actions_addchdir_np(&actions, launch.directory.c_str());
  Strings arguments = launch.arguments;
  const int error = ::posix_spawnp(&pid_, arguments.front().c_str(), &actions, nullptr,
                                   Pointers(arguments).data(), Pointers(variables).data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), arguments.front());
}

Program::~Program() {
  if (Ended()) return;
  Signal(SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

bool Program::Ended() {
  if (int status = 0; !status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return status_.has_value();
}

std::string Program::AwaitLine(const std::string& prefix) {
  std::optional<std::string> rest;
  Eventually([&] {
    const bool ended = Ended();
    const std::string text = "\n" + out();
    const std::size_t at = text.find("\n" + prefix);
    if (at == std::string::npos) return ended;
    const std::size_t start = at + 1 + prefix.size();
    const std::size_t end = text.find('\n', start);
    if (end != std::string::npos) rest = text.substr(start, end - start);
    return ended || rest.has_value();
  });
  if (!rest) throw std::runtime_error("no line '" + prefix + "' in:\n" + out() + err());
  return *rest;
}

void Program::Signal(int signal) const {
  if (!status_) ::kill(pid_, signal);
}

::testing::AssertionResult Program::Exits(int expected) {
  Eventually([this] { return Ended(); }, kPatience);
  if (status_ == expected) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << (status_ ? "exited with " + std::to_string(*status_) : "still running") << ":\n"
         << out() << err();
}

ProgramTest::ProgramTest()
    : launch_{.variables = {{"TENSORFERRY_SHM_DIR", node_.shm.path()},
                            {"TENSORFERRY_SPILL_DIR", node_.spill.path()},
                            {"TENSORFERRY_METRICS_LISTEN", "127.0.0.1:0"}},
              .directory = work_.path()} {}

ProgramTest::Running ProgramTest::Start(Strings arguments) const {
  Program::Launch launch = launch_;
  launch.arguments = std::move(arguments);
  launch.arguments.insert(launch.arguments.begin(), TENSORFERRY_PROGRAM);
  return std::make_unique<Program>(launch);
}

ProgramTest::Running ProgramTest::StartReceiver(const Strings& more) const {
  Strings arguments = {"recv", "decode", "--out", "out"};
  arguments.insert(arguments.end(), more.begin(), more.end());
  Running receiver = Start(arguments);
  receiver->AwaitLine("listening at ");
  return receiver;
}

std::string ProgramTest::Output(int status, const Strings& arguments) const {
  const Running program = Start(arguments);
  EXPECT_TRUE(program->Exits(status)) << ::testing::PrintToString(arguments);
  return program->out() + program->err();
}

std::string ProgramTest::Received(int number) const {
  return ReadFile(PathOf(fmt::format("out/{:06}.safetensors", number)));
}

}  // namespace tensorferry::testing
