#include "channel/shm/handoff_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <utility>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

struct alignas(cmsghdr) RoomForOneFd {
  std::array<char, CMSG_LEN(sizeof(int))> bytes{};
};

std::string ReleasePacket(LoanRange loans, bool skipped) {
  pb::Handoff packet;
  packet.mutable_release()->set_first(loans.first);
  packet.mutable_release()->set_last(loans.last);
  packet.mutable_release()->set_skipped(skipped);
  return packet.SerializeAsString();
}

// Not a hang-up: a borrower that has closed stops reading, but may still hold views.
bool NobodyReads(int error) { return error == EPIPE || error == ECONNRESET; }

}  // namespace

HandoffSocket::HandoffSocket(io::Fd socket, io::Poller& poller, std::function<void()> on_ready)
    : socket_(std::move(socket)) {
  watch_.emplace(poller, socket_.get(), false, std::move(on_ready));
}

// Returns errno, or 0.
int HandoffSocket::Write(const std::string& packet, int fd) const {
  iovec part{const_cast<char*>(packet.data()), packet.size()};
  msghdr header{.msg_iov = &part, .msg_iovlen = 1};
  RoomForOneFd control;
  if (fd >= 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = control.bytes.size();
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  return ::sendmsg(socket_.get(), &header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? errno : 0;
}

void HandoffSocket::Send(const pb::Handoff& packet) {
  Queue({.packet = packet.SerializeAsString()});
}

void HandoffSocket::Signal(int ring_signal) {
  pb::Handoff packet;
  packet.set_ring(static_cast<pb::Handoff::RingSignal>(ring_signal));
  Send(packet);
}

void HandoffSocket::UseRings(std::shared_ptr<transport::RingPair> rings) {
  const std::lock_guard lock(mutex_);
  rings_ = std::move(rings);
}

bool HandoffSocket::ReleaseByRing(LoanRange loans) {
  std::unique_lock lock(mutex_);
  if (!rings_) return false;
  pb::Handoff packet;
  packet.mutable_release()->set_first(loans.first);
  packet.mutable_release()->set_last(loans.last);
  record_.clear();
  transport::AppendRecord(packet, record_);
  if (!rings_->releases.HasRoom(record_.size())) return false;
  rings_->releases.Write(record_);
  const bool must_wake = rings_->releases.TakeReaderWait();
  lock.unlock();
  if (must_wake) Signal(pb::Handoff::RING_SIGNAL_LOOK);
  return true;
}

void HandoffSocket::Release(LoanRange loans, bool skipped) {
  if (!skipped && ReleaseByRing(loans)) return;
  Queue(skipped ? Waiting{.packet = ReleasePacket(loans, true)} : Waiting{.released = loans});
}

void HandoffSocket::Queue(Waiting waiting) {
  const std::lock_guard lock(mutex_);
  if (waiting.packet.empty() && !backlog_.empty() && backlog_.back().packet.empty() &&
      backlog_.back().released.last + 1 == waiting.released.first) {
    backlog_.back().released.last = waiting.released.last;
  } else {
    backlog_.push_back(std::move(waiting));
  }
  if (!wants_write_ || !watch_) FlushLocked();
}

void HandoffSocket::Flush() {
  const std::lock_guard lock(mutex_);
  FlushLocked();
}

void HandoffSocket::FlushLocked() {
  for (; !backlog_.empty(); backlog_.pop_front()) {
    const Waiting& next = backlog_.front();
    const int error =
        Write(next.packet.empty() ? ReleasePacket(next.released, false) : next.packet);
    if (error != 0 && !NobodyReads(error)) break;
  }
  WantWrite(!backlog_.empty());
}

void HandoffSocket::WantWrite(bool wanted) {
  if (std::exchange(wants_write_, wanted) != wanted && watch_) watch_->WantWrite(wanted);
}

HandoffSocket::Passed HandoffSocket::Pass(const pb::Handoff& packet, int fd) {
  const std::lock_guard lock(mutex_);
  const int error = backlog_.empty() ? Write(packet.SerializeAsString(), fd) : EAGAIN;
  if (error == 0 || NobodyReads(error)) return Passed::kYes;
  // With ETOOMANYREFS the socket polls writable, so only a timer can retry.
  if (error != EAGAIN) return Passed::kLater;
  WantWrite(true);
  return Passed::kWhenWritable;
}

HandoffSocket::Received HandoffSocket::Receive(pb::Handoff& packet, io::Fd& fd) {
  std::array<char, 256> bytes;
  iovec part{bytes.data(), bytes.size()};
  RoomForOneFd control;
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = control.bytes.size()};
  ssize_t size = 0;
  fd = io::Fd::Open([&] {
    // After a peer's death one call may give ECONNRESET, and what it sent is still to be read.
    do {
      size = ::recvmsg(socket_.get(), &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    } while (size < 0 && (errno == ECONNRESET || errno == EINTR));
    int passed = -1;
    const cmsghdr* rights = size < 0 ? nullptr : CMSG_FIRSTHDR(&header);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == control.bytes.size()) {
      std::memcpy(&passed, CMSG_DATA(rights), sizeof passed);
    }
    return passed;
  });
  if (size < 0) return Received::kNothing;
  if (size == 0) {
    // An empty packet also reads as 0 bytes, and must not free what the peer still reads.
    pollfd state{.fd = socket_.get(), .events = POLLRDHUP};
    return ::poll(&state, 1, 0) > 0 ? Received::kHangUp : Received::kMalformed;
  }
  const bool whole = (header.msg_flags & MSG_TRUNC) == 0;
  return whole && packet.ParseFromArray(bytes.data(), static_cast<int>(size))
             ? Received::kPacket
             : Received::kMalformed;
}

void HandoffSocket::Detach() {
  {
    const std::lock_guard lock(mutex_);
    watch_.reset();
    // From here on only another release would send these, and a view may live for long.
    const base::Time deadline = base::Clock::now() + std::chrono::milliseconds(100);
    for (FlushLocked(); !backlog_.empty() && base::Clock::now() < deadline; FlushLocked()) {
      pollfd writable{.fd = socket_.get(), .events = POLLOUT};
      ::poll(&writable, 1, 10);
    }
  }
  // An unread descriptor would keep its segment alive for as long as any view.
  ::shutdown(socket_.get(), SHUT_RD);
  std::array<char, 1> ignored{};
  while (::recv(socket_.get(), ignored.data(), ignored.size(), MSG_DONTWAIT) > 0) {
  }
}

}  // namespace tensorferry::channel
