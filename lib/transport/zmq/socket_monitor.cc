#include "transport/zmq/socket_monitor.h"

#include <atomic>
#include <cstring>
#include <string>
#include <utility>

#include "transport/zmq/zmq_calls.h"

namespace tensorferry::transport {
namespace {

// Never one that was used before: ZeroMQ frees an address some time after its socket is closed.
std::string NewAddress() {
  static std::atomic<std::uint64_t> last{0};
  return "inproc://monitor-" + std::to_string(++last);
}

}  // namespace

SocketMonitor::SocketMonitor(zmq::context_t& context, io::Poller& poller, zmq::socket_t& watched,
                             int events, OnEvent on_event)
    : watched_(watched), reader_(context, zmq::socket_type::pair), on_event_(std::move(on_event)) {
  reader_.set(zmq::sockopt::rcvhwm, 0);  // A full queue would block ZeroMQ's thread.
  watch_.emplace(poller, reader_.get(zmq::sockopt::fd), false, [this] { Read(); });
  const std::string address = NewAddress();
  if (zmq_socket_monitor(watched.handle(), address.c_str(), events) != 0) throw zmq::error_t();
  Uninterrupted([&] { reader_.connect(address); });
}

// An event that has no reader would block ZeroMQ's thread too.
SocketMonitor::~SocketMonitor() { zmq_socket_monitor(watched_.handle(), nullptr, 0); }

void SocketMonitor::Read() {
  while ((Events(reader_) & ZMQ_POLLIN) != 0) {
    const zmq::message_t part = ReceivePart(reader_);
    ReceivePart(reader_);  // The address.
    std::uint16_t event = 0;
    int fd = 0;
    std::memcpy(&event, part.data(), sizeof event);
    std::memcpy(&fd, part.data<char>() + sizeof event, sizeof fd);
    on_event_(event, fd);
  }
}

// An outcome does not name its connection, so outcomes are only counted.
bool FailedHandshakes::Note(std::uint16_t event, int fd) {
  bool failed = false;
  if (event == ZMQ_EVENT_ACCEPTED) {
    unsure_.insert(fd);
  } else if (event != ZMQ_EVENT_DISCONNECTED) {
    ++outcomes_;
  } else if (unsure_.erase(fd) == 0) {
    return false;
  } else if (outcomes_ > 0) {
    --outcomes_;
  } else {
    failed = true;
  }
  if (outcomes_ >= unsure_.size()) {
    unsure_.clear();
    outcomes_ = 0;
  }
  return failed;
}

}  // namespace tensorferry::transport
