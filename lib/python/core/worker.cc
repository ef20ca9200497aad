// The calls behind tensorferry._worker and tensorferry.Request.

#include "pipeline/worker/worker.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "base/log.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/tensor_arguments.h"
#include "pipeline/worker/shutdown.h"

namespace tensorferry::python {
namespace {

constexpr Duration kSignalCheck = std::chrono::milliseconds(100);

void AwaitCancel(const Request& request, base::Time until) {
  while (base::Clock::now() < until && !base::Interrupt::Raised()) {
    if (request.WaitCancelled(std::min<Duration>(until - base::Clock::now(), kSignalCheck))) return;
  }
}

nb::object StateOf(const Request& request) {
  std::any& state = request.state();
  if (!state.has_value()) state = std::make_shared<ObjectRef>(nb::dict());
  return nb::borrow(std::any_cast<std::shared_ptr<ObjectRef>&>(state)->get());
}

void EmitTensors(const Request& request, nb::handle tensors, nb::handle meta, nb::handle stream) {
  TensorArguments arguments(stream);
  const std::vector<TensorRef> sources = arguments.Sources(tensors);
  WithoutGil([&, bytes = Bytes(meta, "meta")] { request.Emit(sources, bytes); });
}

struct StageWorker {
  explicit StageWorker(const nb::list& arguments) {
    std::vector<std::string> texts;
    for (const nb::handle argument : arguments) texts.push_back(Bytes(argument, "an argument"));
    launch = pipeline::Launch::FromArguments(texts);
    WithoutGil([&] { worker.emplace(launch); });
  }

  pipeline::Launch launch;
  std::optional<pipeline::Worker> worker;
  std::optional<pipeline::Shutdown> shutdown;
};

using Task = pipeline::Worker::Task;

// The main thread wakes at intervals, to run the signal handlers that the stage has set in Python.
std::optional<Task> NextTask(pipeline::Worker& worker) {
  if (::gettid() != ::getpid()) return worker.Next();
  do {
    if (auto task = worker.Next(base::Clock::now() + kSignalCheck)) return task;
  } while (!worker.AwaitStop({}) && !base::Interrupt::Raised());
  return std::nullopt;
}

nb::object TakeContinuation(Task& task) {
  if (!task.continuation.has_value()) return nb::none();
  return nb::borrow(
      std::any_cast<std::shared_ptr<ObjectRef>>(std::exchange(task.continuation, {}))->get());
}

void FinishTask(StageWorker& self, Task& task, int code, nb::handle text) {
  std::optional<pipeline::Failure> failure;
  if (!text.is_none())
    failure = pipeline::Failure::Of(Error(static_cast<ErrorCode>(code), Text(text, "a failure")));
  WithoutGil([&] { self.worker->Finish(std::move(task), failure); });
}

void BindJob(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Request>(module, "Job")
      .def("id", [](const Request& self) { return Str(self.id()); })
      .def("traceparent", [](const Request& self) { return Str(self.traceparent()); })
      .def("parameters", [](const Request& self) { return Str(self.parameters()); })
      .def("remaining", [](const Request& self) { return base::Seconds(self.remaining()); })
      .def("cancelled", &Request::cancelled)
      .def("is_blocked",
           [](const Request& self) { return pipeline::Job::Of(self).output().is_blocked(); })
      .def(
          "wait_cancelled",
          [](const Request& self, nb::handle seconds) {
            const base::Time until = base::After(
                base::Clock::now(), Seconds(seconds, "seconds").value_or(Duration::max()));
            WithoutGil([&] { AwaitCancel(self, until); });
            return self.cancelled();
          },
          any)
      .def("state", StateOf)
      .def("emit", EmitTensors, any, any, any)
      .def("empty",
           [](const Request& self, const std::vector<std::int64_t>& shape, nb::handle dtype) {
             return WithoutGil([&, type = ToDType(dtype)] { return self.Empty(shape, type); });
           });
  module.def("describe_request", [](const Request& request) {
    return Str(pipeline::DescribeRequest(request.id(), request.traceparent()));
  });
}

}  // namespace

void BindWorker(nb::module_& module) {
  BindJob(module);
  nb::class_<Task>(module, "Task")
      .def("job", [](const Task& self) { return Request(self.job); })
      .def("pause",
           [](Task& self, nb::object rest) {
             self.job->continuation = std::make_shared<ObjectRef>(std::move(rest));
           })
      .def("take_paused", TakeContinuation)
      .def("take_message", [](Task& self) {
        std::optional<Message> message = std::exchange(self.message, std::nullopt);
        return message ? Wrap(std::move(*message)) : nb::none();
      });
  nb::class_<StageWorker>(module, "Worker")
      .def(nb::init<const nb::list&>())
      .def("stage",
           [](const StageWorker& self) {
             const pipeline::StageSpec& stage = self.launch.stage;
             return nb::make_tuple(Str(self.launch.spec.directory), Str(stage.handler),
                                   Str(stage.python_options), stage.concurrency);
           })
      .def("set_ready",
           [](StageWorker& self, const std::vector<int>& signals, bool handles_end) {
             WithoutGil([&] {
               self.shutdown.emplace(*self.worker, signals);
               self.worker->SetReady(handles_end);
             });
           })
      .def("next",
           [](StageWorker& self) { return WithoutGil([&] { return NextTask(*self.worker); }); })
      .def("finish", FinishTask, nb::arg(), nb::arg(), nb::arg().none())
      .def("await_stop",
           [](StageWorker& self) {
             WithoutGil([&] {
               while (!self.worker->AwaitStop(kSignalCheck) && !base::Interrupt::Raised()) {
               }
             });
             WithoutGil([&] { self.shutdown->Wait(); });
           })
      .def("close", [](StageWorker& self) {
        WithoutGil([&] {
          self.shutdown.reset();
          self.worker->Close();
        });
      });
  module.def("stop_signals", pipeline::StopSignals);
  module.def("on_stop_signal", pipeline::Shutdown::OnSignal);
  module.def("exit_soon", [](int status) { pipeline::ExitBy(base::Clock::now(), status); });
  module.def("log_to_stderr", [] { SetLogSink(nullptr); });
  module.def("log", [](int level, nb::handle line) {
    base::LogLine(static_cast<LogLevel>(level), Text(line, "a line"));
  });
}

}  // namespace tensorferry::python
