// The calls behind tensorferry.Endpoint, which documents them and gives every argument.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "config/settings.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/owned_endpoint.h"
#include "core/tensor_arguments.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::python {
namespace {

using Any = nb::handle;

Delivery Send(OwnedEndpoint& self, Any to, Any tensors, Any request_id, Any key, Any meta, Any ttl,
              Any stream, bool blocking, Any timeout) {
  const SendOptions options{Text(request_id, "request_id"),
                            Text(key, "key"),
                            Bytes(meta, "meta"),
                            Seconds(ttl, "ttl"),
                            Seconds(timeout),
                            blocking};
  TensorArguments arguments(stream);
  const std::vector<TensorRef> sources = arguments.Sources(tensors);
  if (nb::isinstance<nb::list>(to) || nb::isinstance<nb::tuple>(to)) {
    std::vector<Target> receivers;
    for (const Any one : to) receivers.push_back(ToTarget(one, "a receiver"));
    return WithoutGil([&] { return self->SendToAll(receivers, sources, options); });
  }
  const Target receiver = ToTarget(to, "a receiver");
  // To get the GIL back can take milliseconds, and a small message takes microseconds.
  const std::shared_ptr<internal::Engine>& engine = internal::Access::EngineOf(*self);
  auto sent = engine->Counted(
      [&] { return internal::TrySendSmall(engine->sending(), receiver, sources, options); });
  if (sent) return internal::Access::MakeDelivery(engine, std::move(sent));
  return WithoutGil([&] { return self->Send(receiver, sources, options); });
}

Buffer Empty(OwnedEndpoint& self, const std::vector<std::int64_t>& shape, Any dtype, Any timeout) {
  const DType type = ToDType(dtype);
  const std::optional<Duration> limit = Seconds(timeout);
  return WithoutGil([&] { return self->Empty(shape, type, limit); });
}

nb::bytes Put(OwnedEndpoint& self, Any tensors, Any request_id, Any key, Any meta,
              std::optional<std::uint32_t> readers, Any ttl, Any stream, Any timeout,
              const nb::list& reader_names, bool replace) {
  PutOptions options{Text(request_id, "request_id"),
                     OptionalText(key, "key"),
                     Bytes(meta, "meta"),
                     readers,
                     Seconds(ttl, "ttl"),
                     Seconds(timeout)};
  for (const nb::handle name : reader_names)
    options.reader_names.push_back(Text(name, "a reader's name"));
  options.replace = replace;
  TensorArguments arguments(stream);
  const std::vector<TensorRef> sources = arguments.Sources(tensors);
  return ToBytes(WithoutGil([&] { return self->Put(sources, options); }));
}

void Renew(OwnedEndpoint& self, Any ticket, Any ttl, Any timeout) {
  WithoutGil([&self, bytes = Bytes(ticket, "the ticket"), life = Seconds(ttl, "ttl"),
              limit = Seconds(timeout)] { self->Renew(bytes, life, limit); });
}

void Drop(OwnedEndpoint& self, Any ticket, Any timeout) {
  WithoutGil([&self, bytes = Bytes(ticket, "the ticket"), limit = Seconds(timeout)] {
    self->Drop(bytes, limit);
  });
}

nb::list Peers(OwnedEndpoint& self) {
  nb::list peers;
  for (const PeerStatus& status : WithoutGil([&] { return self->peers(); })) {
    peers.append(nb::make_tuple(Peer(status.peer), status.up,
                                status.path ? nb::object(Str(ToString(*status.path))) : nb::none(),
                                Str(status.reason), status.held_bytes, Str(status.channel)));
  }
  return peers;
}

// The C++ side of `python -m tensorferry.bench`. Each of `turns` sends `count` messages, and then
// receives them.
void ExchangeMessages(OwnedEndpoint& sender, OwnedEndpoint& receiver, Any tensors, int turns,
                      int count) {
  TensorArguments arguments{nb::none()};
  const std::vector<TensorRef> sources = arguments.Sources(tensors);
  WithoutGil([&] {
    for (int turn = 0; turn < turns; ++turn) {
      for (int i = 0; i < count; ++i) sender->Send(receiver->name(), sources, {.request_id = "r"});
      for (int i = 0; i < count; ++i) {
        const Message message = receiver->Recv();
        for (const TensorRef& source : sources) {
          if (message[source.name].dtype() != source.dtype) throw Corrupt("a dtype has changed");
        }
      }
    }
  });
}

nb::list Outcomes(const Delivery& self, Any timeout) {
  nb::list outcomes;
  for (const auto& failure :
       WithoutGil([&self, limit = Seconds(timeout)] { return self.Outcomes(limit); }))
    outcomes.append(failure ? ToPython(*failure) : nb::none());
  return outcomes;
}

void BindDelivery(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Delivery>(module, "Delivery")
      .def("staged", &Delivery::staged)
      .def("done", &Delivery::done)
      .def(
          "wait_staged",
          [](const Delivery& self, Any timeout) {
            WithoutGil([&self, limit = Seconds(timeout)] { self.WaitStaged(limit); });
          },
          any)
      .def(
          "wait",
          [](const Delivery& self, Any timeout) {
            WithoutGil([&self, limit = Seconds(timeout)] { self.Wait(limit); });
          },
          any)
      .def("outcomes", Outcomes, any)
      .def("on_done", [](const Delivery& self, nb::object callback) {
        self.OnDone(QueuedCallback(std::move(callback)));
      });
}

}  // namespace

void BindEndpoint(nb::module_& module) {
  const auto any = nb::arg().none();
  BindDelivery(module);
  nb::class_<OwnedEndpoint> endpoint(module, "Endpoint");
  endpoint.def(nb::init<Any, Any, const nb::dict&>(), any, any, any)
      .def("name", [](OwnedEndpoint& self) { return Str(self->name()); })
      .def("address", [](OwnedEndpoint& self) { return Str(self->address()); })
      .def("send", Send, any, any, any, any, any, any, any, any, any)
      .def("empty", Empty, any, any, any)
      .def("put", Put, any, any, any, any, any, any, any, any, any, any)
      .def("renew", Renew, any, any, any)
      .def("drop", Drop, any, any)
      .def(
          "cancel",
          [](OwnedEndpoint& self, Any id) {
            WithoutGil([&self, text = Text(id, "request_id")] { self->Cancel(text); });
          },
          any)
      .def(
          "discard",
          [](OwnedEndpoint& self, Any id) {
            return WithoutGil(
                [&self, text = Text(id, "request_id")] { return self->Discard(text); });
          },
          any)
      .def(
          "flush",
          [](OwnedEndpoint& self, Any timeout) {
            WithoutGil([&self, limit = Seconds(timeout)] { self->Flush(limit); });
          },
          any)
      .def(
          "close",
          [](OwnedEndpoint& self, Any timeout) {
            WithoutGil([&self, limit = Seconds(timeout)] { self->Close(limit); });
          },
          any)
      .def("peers", Peers)
      .def("fileno", [](OwnedEndpoint& self) { return self->fileno(); })
      .def("stats", [](OwnedEndpoint& self) { return WithoutGil([&] { return self->stats(); }); })
      .def(
          "metrics_text",
          [](OwnedEndpoint& self) { return Str(WithoutGil([&] { return self->metrics_text(); })); })
      .def("metrics_address", [](OwnedEndpoint& self) { return self->metrics_address(); });
  BindReceiving(module, endpoint);
  Py_AtExit(OwnedEndpoint::CloseAll);
  module.def(
      "read_setting",
      [](Any file, const nb::dict& settings, const std::string& key) {
        const config::Setting* setting = config::FindSetting(key);
        if (setting == nullptr) throw ConfigError("there is no such setting");
        return Str(config::Show(*setting, ToConfig(file, settings)));
      },
      any, any, any);
  module.def("exchange_messages", ExchangeMessages);
}

}  // namespace tensorferry::python
