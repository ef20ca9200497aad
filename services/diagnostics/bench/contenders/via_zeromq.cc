#include <fcntl.h>
#include <sys/stat.h>

#include <zmq.hpp>

#include "cli/stop.h"
#include "cli/system.h"
#include "diagnostics/bench/contender.h"

namespace tensorferry::diagnostics::bench {
namespace {

// A frame for each tensor, over ipc://. Frames are copied in, since the others also let the caller
// overwrite its memory once the send has returned.
class ViaZeromq final : public Contender {
 public:
  ViaZeromq(const Side& side, const Workload& workload)
      : scratch_(cli::OpenFile(side.scratch, O_PATH)), frames_(workload.tensors) {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::sndtimeo, static_cast<int>(kWaitTimeout.count()));
    socket_.set(zmq::sockopt::rcvtimeo, static_cast<int>(kWaitTimeout.count()));
    // By descriptor, as a socket's path holds only 107 bytes.
    const std::string path =
        fmt::format("/proc/self/fd/{}/zeromq-{}", scratch_.get(), workload.bytes());
    const std::string address = "ipc://" + path;
    if (side.leads) {
      socket_.bind(address);
      ::chmod(path.c_str(), S_IRUSR | S_IWUSR);  // Whatever the umask.
      side.other.Write("bound");
    } else {
      side.other.Await();
      socket_.connect(address);
    }
  }

  std::optional<base::Time> Send(const Payload& payload) override {
    for (const TensorRef& tensor : payload.tensors()) {
      const bool last = &tensor == &payload.tensors().back();
      Attempt([&] {
        return socket_.send(zmq::buffer(tensor.data, formats::BytesOf(tensor).size()),
                            last ? zmq::send_flags::none : zmq::send_flags::sndmore);
      });
    }
    return std::nullopt;
  }

  void Receive() override {
    for (zmq::message_t& frame : frames_) Attempt([&] { return socket_.recv(frame); });
  }

  std::vector<formats::Bytes> Received() const override {
    std::vector<formats::Bytes> parts;
    parts.reserve(frames_.size());
    for (const zmq::message_t& frame : frames_) {
      parts.emplace_back(frame.data<std::byte>(), frame.size());
    }
    return parts;
  }

  void Release() override {
    for (zmq::message_t& frame : frames_) frame.rebuild();
  }

 private:
  template <typename Call>
  static void Attempt(const Call& call) {
    try {
      if (!call()) throw Timeout("the other process does not answer over plain ZeroMQ");
    } catch (const zmq::error_t&) {
      cli::ThrowIfStopRequested();
      throw;
    }
  }

  io::Fd scratch_;
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::dealer};
  std::vector<zmq::message_t> frames_;
};

}  // namespace

std::unique_ptr<Contender> MakeZeromq(const Side& side, const Workload& workload) {
  return std::make_unique<ViaZeromq>(side, workload);
}

}  // namespace tensorferry::diagnostics::bench
