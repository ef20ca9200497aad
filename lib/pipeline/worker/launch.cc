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

constexpr Duration kHealthInterval = std::chrono::seconds(1);

std::optional<Failure> Attempt(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    return Failure::Of(error);
  } catch (...) {
    return Failure(Code::kInternal, "the handler threw what is not a std::exception");
  }
  return std::nullopt;
}

void RunBatch(Handler& handler, std::vector<Worker::Task>& tasks) {
  std::vector<Message> messages;
  std::vector<Request> requests;
  for (Worker::Task& task : tasks) {
    const std::optional<Message> message = std::exchange(task.message, std::nullopt);
    task.is_left_out = message && task.job->is_cancelled();
    if (!message || task.is_left_out) continue;
    messages.push_back(*message);
    requests.emplace_back(task.job);
  }
  if (messages.empty()) return;
  if (const std::optional<Failure> failure =
          Attempt([&] { handler.OnBatch(messages, requests); })) {
    for (const Request& request : requests) request.Fail(*failure);
  }
}

void RunTask(Handler& handler, Worker::Task& task) {
  using Kind = Worker::Task::Kind;
  const Request request(task.job);
  if (task.message) handler.OnMessage(*task.message, request);
  if (task.kind == Kind::kEnd) handler.OnEnd(request);
  if (task.kind == Kind::kCancel) handler.OnCancel(request);
  if (task.kind == Kind::kContinue && !request.cancelled())
    task.job->continuation = std::move(task.continuation);
  RequestState::TakeSteps(request);
}

void RunTasks(Handler& handler, Worker& worker, bool has_batches) {
  for (auto tasks = worker.Next(); !tasks.empty(); tasks = worker.Next()) {
    if (has_batches) RunBatch(handler, tasks);
    for (Worker::Task& task : tasks) {
      const std::optional<Failure> failure = Attempt([&] { RunTask(handler, task); });
      worker.Finish(std::move(task), failure);
    }
  }
}

void CheckHealth(Handler& handler, Worker& worker) {
  bool healthy = false;
  Attempt([&] { healthy = handler.IsHealthy(); });
  worker.SetHealthy(healthy);
}

// Returns once the handler's hook has run on the new thread, or throws what that threw.
std::thread StartHandlerThread(Handler& handler, Worker& worker, bool has_batches) {
  // The library's threads block every signal, and processes that the handler starts would inherit
  // that. So the new thread takes this thread's mask.
  sigset_t mask;
  ::pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  const auto started = std::make_shared<std::promise<void>>();
  std::future<void> outcome = started->get_future();
  std::thread thread =
      base::StartThread("tf-handler", [&handler, &worker, has_batches, mask, started] {
        ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
        try {
          handler.OnThreadStart();
        } catch (...) {
          return started->set_exception(std::current_exception());
        }
        started->set_value();
        RunTasks(handler, worker, has_batches);
      });
  try {
    outcome.get();
  } catch (...) {
    thread.join();
    throw;
  }
  return thread;
}

void StartHandlerThreads(Handler& handler, Worker& worker, const StageSpec& stage,
                         std::vector<std::thread>& threads) {
  try {
    while (threads.size() < stage.concurrency)
      threads.push_back(StartHandlerThread(handler, worker, stage.batch_size != 0));
  } catch (const Exhausted& error) {
    if (threads.empty()) throw;
    base::Log(LogLevel::kWarning, "going on with a concurrency of {}: {}", threads.size(),
              error.what());
  }
}

}  // namespace

Launch Launch::FromArguments(std::span<const std::string> arguments) {
  if (arguments.size() < 5) {
    throw ConfigError(
        "this is a stage of a pipeline. Name it as a handler in a pipeline file, and start it with "
        "`tensorferry worker` or `tensorferry up`");
  }
  Launch launch{.spec = Spec::Read(arguments[0], arguments[1]), .name = arguments[3]};
  launch.replica = std::stoul(arguments[4]);
  launch.stage = launch.spec.Stage(arguments[2]);
  for (const std::string& setting : arguments.subspan(5)) {
    const std::size_t equals = setting.find('=');
    launch.config.Set(setting.substr(0, equals),
                      equals == std::string::npos ? "" : setting.substr(equals + 1));
  }
  return launch;
}

std::vector<std::string> Launch::ToArguments() const {
  std::vector<std::string> arguments = {spec.path, spec.source, stage.name, name,
                                        std::to_string(replica)};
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
      StartHandlerThreads(*handler, worker, launch.stage, threads);
    }
    const bool has_hooks = launch.stage.language != StageSpec::Language::kBuiltIn;
    if (has_hooks) {
      CheckHealth(*handler, worker);
      threads.push_back(base::StartThread("tf-health", [&] {
        while (!worker.AwaitStop(kHealthInterval)) CheckHealth(*handler, worker);
      }));
    }
    worker.SetReady({.end = has_hooks, .cancel = has_hooks});
    if (on_this_thread) RunTasks(*handler, worker, launch.stage.batch_size != 0);
    shutdown.Wait();
  } catch (...) {
    worker.Close();
    join();
    throw;
  }
  join();
  handler->OnClose();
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
