// The calls behind tensorferry._worker and tensorferry.Request.

#include "pipeline/worker/worker.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "base/log.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/tensor_arguments.h"
#include "pipeline/worker/local_request.h"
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

void EmitTensors(const Request& request, nb::handle tensors, nb::handle meta, nb::handle stream,
                 nb::handle to, bool may_wait) {
  TensorArguments arguments(stream);
  const std::vector<TensorRef> sources = arguments.Sources(tensors);
  WithoutGil([&, bytes = Bytes(meta, "meta"), receiver = Text(to, "to")] {
    pipeline::RequestState::Of(request).Emit(sources, bytes, receiver, may_wait);
  });
}

struct LocalCall {
  std::shared_ptr<pipeline::LocalRequest> request;
};

void BindLocalCall(nb::module_& module) {
  nb::class_<LocalCall>(module, "LocalCall")
      .def("__init__",
           [](LocalCall* self, nb::handle parameters) {
             new (self) LocalCall{
                 std::make_shared<pipeline::LocalRequest>(Text(parameters, "parameters"))};
           })
      .def("job", [](const LocalCall& self) { return Request(self.request); })
      .def("make_input",
           [](const LocalCall& self, nb::handle tensors, nb::handle meta) {
             TensorArguments arguments(Py_None);
             const std::vector<TensorRef> sources = arguments.Sources(tensors);
             return Wrap(WithoutGil([&, bytes = Bytes(meta, "meta")] {
               return self.request->MakeInput(sources, bytes);
             }));
           })
      .def("take_outputs", [](const LocalCall& self) {
        nb::list outputs;
        for (HandlerOutput& output : self.request->TakeOutputs())
          outputs.append(nb::make_tuple(Wrap(std::move(output.message)), Str(output.to)));
        return outputs;
      });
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
std::vector<Task> NextTasks(pipeline::Worker& worker) {
  if (::gettid() != ::getpid()) return worker.Next();
  do {
    if (auto tasks = worker.Next(base::Clock::now() + kSignalCheck); !tasks.empty()) return tasks;
  } while (!worker.AwaitStop({}) && !base::Interrupt::Raised());
  return {};
}

const char* KindOf(const Task& task) {
  constexpr std::array kNames = {"message", "end", "cancel", "continue"};
  return kNames.at(static_cast<std::size_t>(task.kind));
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
      .def("is_far_behind",
           [](const Request& self) { return pipeline::RequestState::Of(self).is_far_behind(); })
      .def("replica", &Request::replica)
      .def("cancelled", &Request::cancelled)
      .def("is_blocked",
           [](const Request& self) { return pipeline::RequestState::Of(self).is_blocked(); })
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
      .def("emit", EmitTensors, any, any, any, any, nb::arg())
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
  BindLocalCall(module);
  nb::class_<Task>(module, "Task")
      .def("job", [](const Task& self) { return Request(self.job); })
      .def("pause",
           [](Task& self, nb::object rest) {
             self.job->continuation = std::make_shared<ObjectRef>(std::move(rest));
           })
      .def("kind", KindOf)
      .def("leave_out", [](Task& self) { self.is_left_out = true; })
      .def("on_cancel",
           [](Task& self, nb::object callback) {
             self.job->OnCancel(
                 [queue = QueuedCallback(std::move(callback))] { queue(std::nullopt); });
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
                                   Str(stage.python_options), stage.concurrency,
                                   stage.batch_size != 0);
           })
      .def("set_ready",
           [](StageWorker& self, const std::vector<int>& signals, bool has_end, bool has_cancel) {
             WithoutGil([&] {
               self.shutdown.emplace(*self.worker, signals);
               self.worker->SetReady({has_end, has_cancel});
             });
           })
      .def("next",
           [](StageWorker& self) { return WithoutGil([&] { return NextTasks(*self.worker); }); })
      .def("set_healthy",
           [](StageWorker& self, bool healthy) {
             WithoutGil([&] { self.worker->SetHealthy(healthy); });
           })
      .def("has_stopped",
           [](StageWorker& self, double seconds) {
             return WithoutGil([&] {
               return self.worker->AwaitStop(
                   std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds)));
             });
           })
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
