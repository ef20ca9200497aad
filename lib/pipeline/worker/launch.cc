#include "pipeline/worker/launch.h"

#include <sysexits.h>

#include <csignal>
#include <cstdlib>
#include <future>

#include "base/log.h"
#include "base/thread.h"
#include "config/settings.h"
#include "pipeline/worker/shutdown.h"
#include "pipeline/worker/worker.h"

namespace tensorferry {
namespace pipeline {
namespace {

void RunTask(Handler& handler, Worker& worker, Worker::Task task) {
  std::optional<Failure> failure;
  try {
    const Request request(task.job);
    if (task.continuation.has_value()) {
      if (!task.job->outcome()) task.job->continuation = std::move(task.continuation);
    } else {
      task.message ? handler.OnMessage(*task.message, request) : handler.OnEnd(request);
    }
    while (task.job->continuation.has_value() && !task.job->outcome() &&
           !task.job->output().is_blocked()) {
      std::any_cast<std::function<void(const Request&)>>(std::exchange(task.job->continuation, {}))(
          request);
    }
  } catch (const std::exception& error) {
    failure = Failure::Of(error);
  } catch (...) {
    failure.emplace(Code::kInternal, "the handler threw what is not a std::exception");
  }
  worker.Finish(std::move(task), failure);
}

void RunTasks(Handler& handler, Worker& worker) {
  while (auto task = worker.Next()) RunTask(handler, worker, std::move(*task));
}

// Returns once the handler's hook has run on the new thread, or throws what that threw.
std::thread StartHandlerThread(Handler& handler, Worker& worker) {
  // The library's threads block every signal, and processes that the handler starts would inherit
  // that. So the new thread takes this thread's mask.
  sigset_t mask;
  ::pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  const auto started = std::make_shared<std::promise<void>>();
  std::future<void> outcome = started->get_future();
  std::thread thread = base::StartThread("tf-handler", [&handler, &worker, mask, started] {
    ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    try {
      handler.OnThreadStart();
    } catch (...) {
      return started->set_exception(std::current_exception());
    }
    started->set_value();
    RunTasks(handler, worker);
  });
  try {
    outcome.get();
  } catch (...) {
    thread.join();
    throw;
  }
  return thread;
}

void StartHandlerThreads(Handler& handler, Worker& worker, std::size_t count,
                         std::vector<std::thread>& threads) {
  try {
    while (threads.size() < count) threads.push_back(StartHandlerThread(handler, worker));
  } catch (const Exhausted& error) {
    if (threads.empty()) throw;
    base::Log(LogLevel::kWarning, "going on with a concurrency of {}: {}", threads.size(),
              error.what());
  }
}

}  // namespace

Launch Launch::FromArguments(std::span<const std::string> arguments) {
  if (arguments.size() < 4) {
    throw ConfigError(
        "this is a stage of a pipeline. Name it as a handler in a pipeline file, and start it with "
        "`tensorferry worker` or `tensorferry up`");
  }
  Launch launch{.spec = Spec::Read(arguments[0], arguments[1]), .name = arguments[3]};
  launch.stage = launch.spec.Stage(arguments[2]);
  for (const std::string& setting : arguments.subspan(4)) {
    const std::size_t equals = setting.find('=');
    launch.config.Set(setting.substr(0, equals),
                      equals == std::string::npos ? "" : setting.substr(equals + 1));
  }
  return launch;
}

std::vector<std::string> Launch::ToArguments() const {
  std::vector<std::string> arguments = {spec.path, spec.source, stage.name, name};
  for (const config::Setting& setting : config::Settings()) {
    const std::string value = config::Show(setting, config);
    if (value != config::Show(setting, Config()))
      arguments.push_back(std::string(setting.key) + "=" + value);
  }
  return arguments;
}

void RunWorker(const Launch& launch, const HandlerFactory& make) {
  Worker worker(launch);
  const std::unique_ptr<Handler> handler = make(launch.stage.options);
  if (!handler) throw ConfigError("the stage's factory made no handler");

  const bool on_this_thread = launch.stage.concurrency == 1;
  std::vector<std::thread> threads;
  const auto join = [&] {
    for (std::thread& thread : threads) thread.join();
  };
  try {
    Shutdown shutdown(worker, StopSignals());
    if (on_this_thread) {
      handler->OnThreadStart();
    } else {
      StartHandlerThreads(*handler, worker, launch.stage.concurrency, threads);
    }
    worker.SetReady(launch.stage.language != StageSpec::Language::kBuiltIn);
    if (on_this_thread) RunTasks(*handler, worker);
    shutdown.Wait();
  } catch (...) {
    worker.Close();
    join();
    throw;
  }
  join();
}

}  // namespace pipeline

int WorkerMain(int argc, const char* const* argv, const HandlerFactory& make) {
  try {
    const std::vector<std::string> arguments(argv + std::min(argc, 1), argv + argc);
    pipeline::RunWorker(pipeline::Launch::FromArguments(arguments), make);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    base::Log(LogLevel::kError, "{}", error.what());
    const int status =
        dynamic_cast<const ConfigError*>(&error) != nullptr ? EX_CONFIG : EXIT_FAILURE;
    pipeline::ExitBy(base::Clock::now(), status);
    return status;
  }
}

}  // namespace tensorferry
