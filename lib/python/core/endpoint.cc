// The calls behind tensorferry.Endpoint, which documents them and gives every argument.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "base/clock.h"
#include "core/bell.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/operands.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::python {
namespace {

using Any = nb::handle;
using Rows = std::tuple<nb::object, std::optional<std::int64_t>, std::optional<std::int64_t>>;

// Destroying an endpoint flushes it, which other Python threads must not have to wait for.
class Owned {
 public:
  Owned(Any name, Any file, const nb::dict& settings) {
    Config config = Config::FromEnvironment();
    if (!file.is_none()) config.ApplyFile(Text(file, "config"));
    for (const auto [key, value] : settings) config.Set(Text(key, "a key"), Text(value, "a value"));
    const std::string text = OptionalText(name, "name").value_or("");
    endpoint_ = WithoutGil([&] { return Endpoint(text, config); });
  }
  ~Owned() { ResetWithoutGil(endpoint_); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  Endpoint* operator->() { return &*endpoint_; }

 private:
  std::optional<Endpoint> endpoint_;
};

// Rings when a receive that found nothing may find something.
class Watch {
 public:
  int fileno() const { return state_->bell.fileno(); }
  void Clear() const { state_->bell.Clear(); }
  void Arm(Owned& endpoint) const {
    if (state_->armed.exchange(true)) return;
    endpoint->OnChange([weak = std::weak_ptr(state_)] {
      const auto state = weak.lock();
      if (!state) return;
      state->armed = false;
      state->bell.Ring();
    });
  }

 private:
  struct State {
    Bell bell;
    std::atomic<bool> armed{false};
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

Target ToTarget(Any to, const char* what) {
  if (nb::isinstance<Peer>(to)) return nb::cast<const Peer&>(to);
  return Text(to, what);
}

Delivery Send(Owned& self, Any to, Any tensors, Any request_id, Any key, Any meta, Any ttl,
              Any stream, bool blocking, Any timeout) {
  const SendOptions options{Text(request_id, "request_id"),
                            Text(key, "key"),
                            Bytes(meta, "meta"),
                            Seconds(ttl, "ttl"),
                            Seconds(timeout),
                            blocking};
  Operands operands(stream, !blocking);
  const std::vector<TensorRef> sources = operands.Sources(tensors);
  std::vector<Target> receivers;
  if (nb::isinstance<nb::list>(to) || nb::isinstance<nb::tuple>(to)) {
    for (const Any one : to) receivers.push_back(ToTarget(one, "a receiver"));
  } else {
    receivers.push_back(ToTarget(to, "a receiver"));
  }
  return WithoutGil([&] { return self->SendToAll(receivers, sources, options); });
}

nb::object Recv(Owned& self, Any request_id, Any key, Any sender, Any timeout, bool must_have) {
  RecvOptions options{OptionalText(request_id, "request_id"), OptionalText(key, "key"),
                      std::nullopt, Seconds(timeout)};
  if (!sender.is_none()) options.sender = ToTarget(sender, "sender");
  auto message = WithoutGil([&]() -> std::optional<Message> {
    if (must_have) return self->Recv(options);
    return self->TryRecv(options);
  });
  return message ? Wrap(std::move(*message)) : nb::none();
}

Buffer Empty(Owned& self, const std::vector<std::int64_t>& shape, Any dtype, Any timeout) {
  const DType type = ToDType(dtype);
  const Patience patience = Seconds(timeout);
  return WithoutGil([&] { return self->Empty(shape, type, patience); });
}

nb::bytes Put(Owned& self, Any tensors, Any request_id, Any key, Any meta,
              std::optional<std::uint32_t> readers, Any ttl, Any stream, Any timeout) {
  const PutOptions options{Text(request_id, "request_id"),
                           OptionalText(key, "key"),
                           Bytes(meta, "meta"),
                           readers,
                           Seconds(ttl, "ttl"),
                           Seconds(timeout)};
  Operands operands(stream, false);
  const std::vector<TensorRef> sources = operands.Sources(tensors);
  return ToBytes(WithoutGil([&] { return self->Put(sources, options); }));
}

GetOptions ToGetOptions(const std::vector<Rows>& select, Any timeout) {
  GetOptions options{.timeout = Seconds(timeout)};
  for (const auto& [name, begin, end] : select) {
    options.select.push_back({Text(name, "a tensor's name"), begin, end});
  }
  return options;
}

nb::object TryGet(Owned& self, Any owner, Any key, const std::vector<Rows>& select, Any timeout) {
  auto message = WithoutGil(
      [&self, target = ToTarget(owner, "the owner"), text = Text(key, "key"),
       options = ToGetOptions(select, timeout)] { return self->TryGet(target, text, options); });
  return message ? Wrap(std::move(*message)) : nb::none();
}

nb::object Get(Owned& self, Any source, Any key, const std::vector<Rows>& select, Any timeout,
               Any check) {
  const GetOptions options = ToGetOptions(select, timeout);
  if (key.is_none()) {
    const std::string ticket = Bytes(source, "without a key, the ticket");
    return Wrap(WithoutGil([&] { return self->Get(ticket, options); }, check));
  }
  const Target owner = ToTarget(source, "with a key, the owner");
  const std::string text = Text(key, "key");
  return Wrap(WithoutGil([&] { return self->Get(owner, text, options); }, check));
}

void Renew(Owned& self, Any ticket, Any ttl, Any timeout) {
  WithoutGil([&self, bytes = Bytes(ticket, "the ticket"), life = Seconds(ttl, "ttl"),
              patience = Seconds(timeout)] { self->Renew(bytes, life, patience); });
}

void Drop(Owned& self, Any ticket, Any timeout) {
  WithoutGil([&self, bytes = Bytes(ticket, "the ticket"), patience = Seconds(timeout)] {
    self->Drop(bytes, patience);
  });
}

nb::list Peers(Owned& self) {
  nb::list peers;
  for (const PeerStatus& status : WithoutGil([&] { return self->peers(); })) {
    peers.append(nb::make_tuple(Peer(status.peer), status.up,
                                status.path ? nb::object(Str(ToString(*status.path))) : nb::none(),
                                Str(status.reason), status.held_bytes));
  }
  return peers;
}

// The C++ side of `python -m tensorferry.bench`. Returns seconds.
double TimeMessages(Owned& sender, Owned& receiver, Any tensors, int count) {
  Operands operands{nb::none()};
  const std::vector<TensorRef> sources = operands.Sources(tensors);
  return WithoutGil([&] {
    const base::Time start = base::Clock::now();
    for (int i = 0; i < count; ++i) {
      sender->Send(receiver->name(), sources, {.request_id = "r"});
      const Message message = receiver->Recv();
      for (const TensorRef& source : sources) {
        if (message[source.name].dtype() != source.dtype) throw Corrupt("a dtype has changed");
      }
    }
    return base::Seconds(base::Clock::now() - start);
  });
}

void BindDelivery(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Delivery>(module, "Delivery")
      .def("staged", &Delivery::staged)
      .def("done", &Delivery::done)
      .def(
          "wait_staged",
          [](const Delivery& self, Any timeout) {
            WithoutGil([&self, patience = Seconds(timeout)] { self.WaitStaged(patience); });
          },
          any)
      .def(
          "wait",
          [](const Delivery& self, Any timeout) {
            WithoutGil([&self, patience = Seconds(timeout)] { self.Wait(patience); });
          },
          any)
      .def("on_done", [](const Delivery& self, nb::object callback) {
        self.OnDone(Posting(std::move(callback)));
      });
}

}  // namespace

void BindEndpoint(nb::module_& module) {
  const auto any = nb::arg().none();
  BindDelivery(module);
  nb::class_<Owned>(module, "Endpoint")
      .def(nb::init<Any, Any, const nb::dict&>(), any, any, any)
      .def("name", [](Owned& self) { return Str(self->name()); })
      .def("address", [](Owned& self) { return Str(self->address()); })
      .def("send", Send, any, any, any, any, any, any, any, any, any)
      .def("recv", Recv, any, any, any, any, any)
      .def("empty", Empty, any, any, any)
      .def("put", Put, any, any, any, any, any, any, any, any)
      .def("get", Get, any, any, any, any, any)
      .def("try_get", TryGet, any, any, any, any)
      .def("renew", Renew, any, any, any)
      .def("drop", Drop, any, any)
      .def(
          "cancel",
          [](Owned& self, Any id) {
            WithoutGil([&self, text = Text(id, "request_id")] { self->Cancel(text); });
          },
          any)
      .def(
          "discard",
          [](Owned& self, Any id) {
            return WithoutGil(
                [&self, text = Text(id, "request_id")] { return self->Discard(text); });
          },
          any)
      .def(
          "flush",
          [](Owned& self, Any timeout) {
            WithoutGil([&self, patience = Seconds(timeout)] { self->Flush(patience); });
          },
          any)
      .def(
          "close",
          [](Owned& self, Any timeout) {
            WithoutGil([&self, patience = Seconds(timeout)] { self->Close(patience); });
          },
          any)
      .def("peers", Peers)
      .def("fileno", [](Owned& self) { return self->fileno(); })
      .def("stats", [](Owned& self) { return WithoutGil([&] { return self->stats(); }); })
      .def("metrics_text",
           [](Owned& self) { return Str(WithoutGil([&] { return self->metrics_text(); })); })
      .def("metrics_address", [](Owned& self) { return self->metrics_address(); });
  nb::class_<Watch>(module, "Watch")
      .def(nb::init<>())
      .def("fileno", &Watch::fileno)
      .def("clear", &Watch::Clear)
      .def("arm", &Watch::Arm);
  module.def("time_messages", TimeMessages);
}

}  // namespace tensorferry::python
