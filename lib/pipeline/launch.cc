#include "pipeline/launch.h"

#include <sysexits.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <future>

#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "pipeline/worker.h"

namespace tensorferry {
namespace pipeline {
namespace {

constexpr Duration kSignalDelay = std::chrono::milliseconds(100);

std::atomic<bool> signalled{false};

void RunTask(Handler& handler, Worker& worker, Worker::Task task) {
  std::optional<Failure> failure;
  try {
    const Request request(task.job);
    task.message ? handler.OnMessage(*task.message, request) : handler.OnEnd(request);
  } catch (const std::exception& error) {
    failure = Failure::Of(error);
  } catch (...) {
    failure.emplace(Code::kInternal, "the handler threw what is not a std::exception");
  }
  worker.Finish(std::move(task), failure);
}

}  // namespace

Launch Launch::FromArguments(std::span<const std::string> arguments) {
  if (arguments.size() < 3) {
    throw ConfigError(
        "this is a stage of a pipeline. Name it as a handler in a pipeline file, and start it with "
        "`tensorferry worker` or `tensorferry up`");
  }
  Launch launch{.spec = Spec::Read(arguments[0]), .name = arguments[2]};
  launch.stage = launch.spec.Stage(arguments[1]);
  for (const std::string& setting : arguments.subspan(3)) {
    const std::size_t equals = setting.find('=');
    launch.config.Set(setting.substr(0, equals),
                      equals == std::string::npos ? "" : setting.substr(equals + 1));
  }
  return launch;
}

std::vector<std::string> Launch::ToArguments() const {
  std::vector<std::string> arguments = {spec.path, stage.name, name};
  for (const base::Setting& setting : base::Settings()) {
    const std::string value = base::Show(setting, config);
    if (value != base::Show(setting, Config()))
      arguments.push_back(std::string(setting.key) + "=" + value);
  }
  return arguments;
}

void RunWorker(const Launch& launch, const HandlerFactory& make) {
  Worker worker(launch);
  const std::unique_ptr<Handler> handler = make(launch.stage.options);
  if (!handler) throw ConfigError("the stage's factory made no handler");
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { signalled = true; });

  std::vector<std::thread> threads;
  try {
    while (threads.size() < launch.stage.concurrency) {
      threads.push_back(base::StartThread("tf-handler", [&] {
        while (auto task = worker.Next()) RunTask(*handler, worker, std::move(*task));
      }));
    }
  } catch (const Exhausted& error) {
    if (threads.empty()) throw;
    base::Log(LogLevel::kWarning, "going on with a concurrency of {}: {}", threads.size(),
              error.what());
  }
  worker.SetReady();
  while (!worker.AwaitStop(kSignalDelay)) {
    if (signalled) worker.Drain();
  }
  // A handler that ignores its cancel can be neither joined nor destroyed.
  if (!worker.Close()) std::quick_exit(EXIT_FAILURE);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace pipeline

int WorkerMain(int argc, const char* const* argv, const HandlerFactory& make) {
  try {
    const std::vector<std::string> arguments(argv + std::min(argc, 1), argv + argc);
    pipeline::RunWorker(pipeline::Launch::FromArguments(arguments), make);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    base::Log(LogLevel::kError, "{}", error.what());
    return dynamic_cast<const ConfigError*>(&error) != nullptr ? EX_CONFIG : EXIT_FAILURE;
  }
}

}  // namespace tensorferry
