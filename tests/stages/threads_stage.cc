// Says, as JSON, what was set up on the thread of its call, and how a child took SIGTERM.

#include <sys/wait.h>
#include <tensorferry/tensorferry.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <string>

namespace {

thread_local bool made_here = false;
thread_local bool started_here = false;

bool ChildDiesOfSigterm() {
  const pid_t child = ::fork();
  if (child == 0) {
    std::raise(SIGTERM);
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFSIGNALED(status);
}

class Threads final : public tensorferry::Handler {
 public:
  Threads() { made_here = true; }

  void OnThreadStart() override { started_here = true; }

  void OnMessage(const tensorferry::Message&, const tensorferry::Request& request) override {
    for (const bool fact : {made_here, started_here, ChildDiesOfSigterm()}) {
      const std::string json = fact ? "true" : "false";
      request.Emit({tensorferry::EncodeStrings("said", {.shape = {1}, .values = {json}})});
    }
  }
};

}  // namespace

int main(int argc, char** argv) {
  return tensorferry::WorkerMain(
      argc, argv, [](const tensorferry::StageOptions&) { return std::make_unique<Threads>(); });
}
