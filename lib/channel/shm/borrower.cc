#include "channel/shm/borrower.h"

#include <fmt/core.h>

#include <forward_list>
#include <utility>
#include <vector>

#include "base/log.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

constexpr std::size_t kMaxSegments = 65536;

// Holds one loan open.
class Lease {
 public:
  Lease(std::shared_ptr<HandoffSocket> socket, std::uint64_t id)
      : socket_(std::move(socket)), id_(id) {}
  ~Lease() {
    if (!fork_stamp_.inherited()) socket_->Release({id_, id_}, false);
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  void Hold(std::shared_ptr<memory::Segment> segment, std::uint64_t offset, std::uint64_t size) {
    holds_.emplace_front(std::move(segment), offset, size);
  }

  void Hold(std::shared_ptr<device::DeviceSegment> segment) { gpu_segment_ = std::move(segment); }

 private:
  std::shared_ptr<device::DeviceSegment> gpu_segment_;
  std::shared_ptr<HandoffSocket> socket_;
  std::forward_list<memory::Segment::Hold> holds_;
  std::uint64_t id_;
  base::ForkStamp fork_stamp_;
};

}  // namespace

Borrower::Borrower(io::Fd socket, const Resources& resources, std::function<void()> on_ready)
    : socket_(base::MakeProcessBound<HandoffSocket>(std::move(socket), resources.poller,
                                                    std::move(on_ready))),
      resources_(resources) {}

Borrower::~Borrower() {
  socket_->Detach();
  for (const auto& [id, segment] : segments_) {
    if (segment) segment->Abandon();
  }
}

void Borrower::Pump(const OnMalformed& on_malformed) {
  socket_->Flush();
  while (!hung_up_) {
    pb::Handoff packet;
    io::Fd fd;
    const auto received = socket_->Receive(packet, fd);
    if (received == HandoffSocket::Received::kNothing) return;
    hung_up_ = received == HandoffSocket::Received::kHangUp;
    if (!hung_up_ &&
        (received != HandoffSocket::Received::kPacket || !Handle(packet, std::move(fd)))) {
      on_malformed("a packet on its handoff socket is malformed");
    }
  }
}

bool Borrower::Handle(const pb::Handoff& packet, io::Fd fd) {
  if (lender_ == 0) {
    lender_ = packet.lender_instance();
    return lender_ != 0;
  }
  switch (packet.body_case()) {
    case pb::Handoff::kSegment: {
      const std::uint64_t id = packet.segment().id();
      if (HasSegment(id) || segments_.size() + gpu_segments_->size() >= kMaxSegments) return false;
      if (!packet.segment().gpu_uuid().empty()) {
        TakeGpuMemory({id, packet.segment().gpu_uuid(), packet.segment().size()}, std::move(fd));
        return true;
      }
      Take(id, packet.segment().spill() ? memory::Tier::kSpill : memory::Tier::kArena,
           std::move(fd));
      return true;
    }
    case pb::Handoff::kRing:
      return TakeRing(packet.ring(), std::move(fd));
    case pb::Handoff::kRetireSegment:
      return segments_.erase(packet.retire_segment()) != 0;
    case pb::Handoff::kRecallThroughLoan:
      if (const auto skipped = cursor_.Skip(packet.recall_through_loan()))
        socket_->Release(*skipped, true);
      return true;
    default:
      return false;
  }
}

bool Borrower::TakeRing(int signal, io::Fd fd) {
  if (has_had_ring_) return false;
  if (signal == pb::Handoff::RING_SIGNAL_MEMORY) {
    offered_ = transport::RingPair::Map(fd);
    return true;
  }
  has_had_ring_ = true;
  try {
    if (!offered_ || !fd) throw Exhausted("it is out of file descriptors or of memory");
    const auto tell = [this](transport::RingReader::Signal what) {
      socket_->Signal(what == transport::RingReader::Signal::kHasRoom
                          ? pb::Handoff::RING_SIGNAL_LOOK
                          : pb::Handoff::RING_SIGNAL_REFUSED);
    };
    ring_.emplace(resources_.rings, lender_, offered_, std::move(fd), resources_.poller, tell);
    socket_->UseRings(std::move(offered_));
  } catch (const Exhausted& error) {
    base::Log(LogLevel::kWarning, "this process cannot take a peer's ring, so ZeroMQ is used: {}",
              error.what());
    socket_->Signal(pb::Handoff::RING_SIGNAL_REFUSED);
  }
  return true;
}

void Borrower::Take(std::uint64_t id, memory::Tier tier, io::Fd fd) {
  std::shared_ptr<memory::Segment>& segment = segments_[id];
  try {
    if (!fd) throw Exhausted("this process is out of file descriptors (RLIMIT_NOFILE)");
    segment = memory::Segment::Adopt(std::move(fd), id, tier);
    if (tier == memory::Tier::kArena) resources_.staging.PinPeerSegment(segment);
  } catch (const Error& error) {
    static base::RateLimit limit(std::chrono::seconds(10));
    if (limit.Allow()) {
      base::Log(LogLevel::kWarning,
                "cannot map a peer's segment, so what it holds will come inline: {}", error.what());
    }
  }
  pb::Handoff answer;
  answer.set_segment_taken(id);
  socket_->Send(answer);
}

void Borrower::TakeGpuMemory(device::DeviceSegment::Description description, io::Fd fd) {
  const std::uint64_t id = description.id;
  gpu_segments_->try_emplace(id);
  const auto segment = std::make_shared<std::shared_ptr<device::DeviceSegment>>();
  const auto import = [segment, description = std::move(description), &config = resources_.config,
                       file = std::make_shared<io::Fd>(std::move(fd))] {
    try {
      if (config.cuda_arena == 0) throw ConfigError("cuda.arena is 0");
      if (!*file) throw Exhausted("this process is out of file descriptors (RLIMIT_NOFILE)");
      *segment = device::DeviceSegment::Import(*file, description, config.cuda_device);
    } catch (const Error& error) {
      base::Log(LogLevel::kWarning, "cannot map a peer's device arena, so the host's serves: {}",
                error.what());
    }
  };
  const auto answer = [segment, id, known = std::weak_ptr(gpu_segments_),
                       socket = std::weak_ptr(socket_)] {
    if (known.expired()) return;
    known.lock()->at(id) = *segment;
    pb::Handoff packet;
    *segment ? packet.set_segment_taken(id) : packet.set_segment_refused(id);
    socket.lock()->Send(packet);
  };
  resources_.host.RunInBackground("import", import, answer);
}

OpenedOffer Borrower::Open(const Loan& loan, std::uint64_t size) {
  if (!cursor_.CanOpen(loan.id)) throw Expired("its sender had given up on it (peer_timeout)");
  if (const auto skipped = cursor_.Open(loan.id)) socket_->Release(*skipped, true);

  const auto lease = std::make_shared<Lease>(socket_, loan.id);
  const auto require_within = [](const Loan::Run& run, std::uint64_t segment_size) {
    if (run.offset <= segment_size && run.size <= segment_size - run.offset) return;
    throw Corrupt(fmt::format("its {} bytes at offset {} lie outside a segment of {}", run.size,
                              run.offset, segment_size));
  };
  if (const auto gpu = gpu_segments_->find(loan.runs.front().segment);
      gpu != gpu_segments_->end()) {
    if (!gpu->second) return {.payload = {lease}, .fallback_reason = "gpu_refused"};
    const std::uint64_t offset = loan.runs.front().offset;
    require_within({0, offset, size}, gpu->second->description().size);
    lease->Hold(gpu->second);
    // It is writable, since the host only ever sees a copy.
    return {
        .payload = {lease, gpu->second->data() + offset, size, MemoryKind::kDevice, Origin::kPeer},
        .path = Path::kGpu,
        .here = true};
  }
  std::vector<Region> runs;
  for (const Loan::Run& run : loan.runs) {
    const auto found = segments_.find(run.segment);
    if (found == segments_.end())
      throw Corrupt(fmt::format("it names segment {}, which is unknown", run.segment));
    const std::shared_ptr<memory::Segment>& segment = found->second;
    if (!segment) return {.payload = {lease}, .fallback_reason = "segment_refused"};
    require_within(run, segment->size());
    lease->Hold(segment, run.offset, run.size);
    const bool is_spill = segment->tier() == memory::Tier::kSpill;
    runs.push_back({lease, segment->data() + run.offset, run.size,
                    is_spill ? MemoryKind::kSpill : MemoryKind::kArena, Origin::kPeer});
  }
  Region payload = Region::Join(runs);
  if (payload.size < size) throw Corrupt("it is larger than its loan");
  const Path path = payload.kind == MemoryKind::kSpill ? Path::kFile : Path::kShm;
  return {.payload = std::move(payload), .path = path, .here = true, .writable = loan.exclusive};
}

}  // namespace tensorferry::channel
