#include <fmt/core.h>

#include "base/text.h"
#include "core/convert.h"
#include "core/gil.h"
#include "core/tensor_arguments.h"
#include "endpoint/access.h"

namespace tensorferry::python {
namespace {

// A message whose tensors can be released while its sender, ids, meta and path stay readable.
class ReleasableMessage {
 public:
  explicit ReleasableMessage(Message message)
      : sender_(internal::Access::BodyOf(message).sender),
        header_(internal::Access::BodyOf(message).header),
        path_(message.path()),
        stage_(message.stage()),
        message_(std::move(message)) {}

  const Message& message() const {
    if (!message_)
      throw Closed("this message has been released. Take its tensors inside the `with` block");
    return *message_;
  }

  const Peer& sender() const { return *sender_; }
  const std::string& request_id() const { return header_->request_id; }
  const std::string& key() const { return header_->key; }
  const std::string& meta() const { return header_->meta; }
  Path path() const { return path_; }
  const std::string& stage() const { return stage_; }

  void Release() { message_.reset(); }

  std::string Describe() const {
    return fmt::format("<Message of request {} from {}, {}>", base::Quote(request_id()),
                       base::Quote(sender().name),
                       message_ ? fmt::format("{} tensors", message_->size()) : "released");
  }

 private:
  std::shared_ptr<const Peer> sender_;
  std::shared_ptr<const protocol::MessageHeader> header_;
  Path path_;
  std::string stage_;
  std::optional<Message> message_;
};

bool Has(const ReleasableMessage& self, nb::handle name) {
  return nb::isinstance<nb::str>(name) && self.message().contains(Text(name, "a name"));
}

Tensor Lookup(const ReleasableMessage& self, nb::handle name) {
  const Message& message = self.message();
  try {
    if (nb::isinstance<nb::str>(name)) return message[Text(name, "a name")];
  } catch (const InvalidArgument&) {
    // A Mapping raises KeyError.
  }
  PyErr_SetObject(PyExc_KeyError, nb::make_tuple(name).ptr());
  throw nb::python_error();
}

nb::dict AsDict(const ReleasableMessage& self) {
  nb::dict tensors;
  for (Tensor& tensor : self.message().tensors()) {
    const nb::str name = Str(tensor.name());
    tensors[name] = std::move(tensor);
  }
  return tensors;
}

nb::dict Names(const ReleasableMessage& self) {
  nb::dict names;
  const Message& message = self.message();
  for (std::size_t i = 0; i < message.size(); ++i) names[Str(message.at(i).name())] = nb::none();
  return names;
}

nb::object CopyToTargets(const ReleasableMessage& self, nb::handle outs, nb::handle stream,
                         nb::handle timeout) {
  TensorArguments arguments(stream);
  const std::vector<TensorOut> targets = arguments.Targets(outs);
  const std::optional<Duration> limit = Seconds(timeout);
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): another thread may release it.
  const Message message = self.message();
  return Interop("Copy")(WithoutGil([&] { return message.CopyTo(targets, limit); }));
}

void BindPeer(nb::module_& module) {
  nb::class_<Peer>(module, "Peer",
                   "One run of one endpoint. A restarted peer has another `instance`.")
      .def_prop_ro("name", [](const Peer& peer) { return Str(peer.name); })
      .def_prop_ro("group", [](const Peer& peer) { return Str(peer.group); })
      .def_prop_ro("address", [](const Peer& peer) { return Str(peer.address); })
      .def_ro("instance", &Peer::instance)
      .def(
          "__eq__", [](const Peer& a, const Peer& b) { return a.instance == b.instance; },
          nb::is_operator())
      .def("__hash__", [](const Peer& peer) { return peer.instance; })
      .def("__str__", [](const Peer& peer) { return Str(peer.name); })
      .def("__repr__", [](const Peer& peer) {
        return Str(
            fmt::format("<Peer {} at {}>", base::Quote(peer.name), base::Quote(peer.address)));
      });
}

}  // namespace

nb::object Wrap(Message message) { return nb::cast(ReleasableMessage(std::move(message))); }

Message Unwrap(nb::handle message) { return nb::cast<const ReleasableMessage&>(message).message(); }

void BindMessage(nb::module_& module) {
  BindPeer(module);
  nb::class_<ReleasableMessage>(
      module, "Message",
      "A received message: a Mapping from names to Tensors.\n\n"
      "Its memory goes back to the sender once it is released, by `with` or by\n"
      "being dropped, and its Tensors and their views are gone too.")
      .def_prop_ro("sender", [](const ReleasableMessage& self) { return self.sender(); })
      .def_prop_ro("request_id",
                   [](const ReleasableMessage& self) { return Str(self.request_id()); })
      .def_prop_ro("key", [](const ReleasableMessage& self) { return Str(self.key()); })
      .def_prop_ro("meta", [](const ReleasableMessage& self) { return ToBytes(self.meta()); })
      .def_prop_ro(
          "path", [](const ReleasableMessage& self) { return Str(ToString(self.path())); },
          "How its bytes came: one of the names that the `paths` setting takes.")
      .def_prop_ro(
          "stage", [](const ReleasableMessage& self) { return Str(self.stage()); },
          "In a pipeline: the stage that emitted it, or '$client'. Empty for a join of several.")
      .def_prop_ro("nbytes", [](const ReleasableMessage& self) { return self.message().nbytes(); })
      .def("__getitem__", Lookup, nb::arg("name").none())
      .def("__contains__", Has, nb::arg("name").none())
      .def("__len__", [](const ReleasableMessage& self) { return self.message().size(); })
      .def(
          "__bool__", [](const ReleasableMessage&) { return true; },
          "True even with no tensors, so that `if msg := ep.try_recv()` loses nothing.")
      .def("__iter__", [](const ReleasableMessage& self) { return nb::iter(Names(self)); })
      .def("keys", [](const ReleasableMessage& self) { return Names(self).attr("keys")(); })
      .def("values", [](const ReleasableMessage& self) { return AsDict(self).attr("values")(); })
      .def("items", [](const ReleasableMessage& self) { return AsDict(self).attr("items")(); })
      .def(
          "get",
          [](const ReleasableMessage& self, nb::handle name, nb::handle otherwise) {
            return Has(self, name) ? nb::cast(Lookup(self, name)) : nb::borrow(otherwise);
          },
          nb::arg("name").none(), nb::arg("default") = nb::none())
      .def("copy_to", CopyToTargets, nb::arg("outs"), nb::arg("stream") = nb::none(), nb::kw_only(),
           nb::arg("timeout") = nb::none(),
           "Tensor.copy_to for each of a mapping of targets, with one Copy for all.")
      .def("release", &ReleasableMessage::Release,
           "Lets go of the tensors. Those already taken stay valid.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](ReleasableMessage& self, const nb::args&) { self.Release(); })
      .def("__repr__", [](const ReleasableMessage& self) { return Str(self.Describe()); });
}

}  // namespace tensorferry::python
