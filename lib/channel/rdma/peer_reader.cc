#include "channel/rdma/peer_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/text.h"
#include "base/thread.h"

namespace tensorferry::channel::rdma {
namespace {

// With 1 MiB, the software provider is a tenth slower. A small payload waits behind two of these.
constexpr std::uint64_t kPieceBytes = 4 * kMiB;
constexpr Duration kLookInterval = std::chrono::milliseconds(10);
constexpr Duration kRetryInterval = std::chrono::milliseconds(1);
// The reads of a fetch that was given up get this long to end by themselves.
constexpr Duration kTimeToDrain = std::chrono::milliseconds(100);
constexpr Duration kFirstRest = std::chrono::seconds(1);
constexpr Duration kLongestRest = std::chrono::seconds(30);

}  // namespace

// One port, and the reads that are under way on it.
class PeerReader::Rail {
 public:
  // `stalled` is how long reads have waited since one last ended. It outlives the port, so that
  // fetches that are given up sooner still show a rail that is down.
  Rail(PeerReader& reader, const std::shared_ptr<const Domain>& domain, std::size_t index,
       Duration& stalled)
      : reader_(reader),
        stalled_(stalled),
        index_(index),
        remote_index_(index % reader.remote_.size()),
        probe_region_(domain, probed_),
        port_(std::in_place, domain) {
    port_->SetPeer(reader.remote_[remote_index_].address);
  }

  // A piece goes back only once the port has closed, since until then a read may write to it.
  ~Rail() {
    port_.reset();
    unposted_.clear();
    for (; !asked_.empty(); asked_.pop_back()) reader_.queue_.Return(asked_.back(), false);
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  void Probe() {
    stalled_ = {};
    reads_left_.push_back(1);
    unposted_.push_back(
        {probed_, &probe_region_, reader_.remote_[remote_index_].probe, first_token_});
    while (reads_left_.front() > 0 && !reader_.stopping_) Advance();
    reads_left_.clear();
    ++first_token_;
  }

  // Returns when the reader stops or is idle, or when a fetch that was given up needs the port
  // closed.
  void Pull() {
    for (std::vector<Piece> fresh; !reader_.stopping_; fresh.clear()) {
      if (!reader_.queue_.TakePieces(asked_, fresh,
                                     base::After(base::Clock::now(), reader_.times_.idle)))
        return;
      while (reads_left_.size() < asked_.size()) Split(asked_[reads_left_.size()]);
      Advance();
      for (; !asked_.empty() && reads_left_.front() == 0; ++first_token_) {
        asked_.front().done = asked_.front().piece.size;
        reader_.queue_.Return(asked_.front(), false);
        asked_.pop_front();
        reads_left_.pop_front();
      }
      if (stalled_ > kTimeToDrain && reader_.queue_.HasGivenUp()) return;
    }
  }

 private:
  struct Read {
    std::span<std::byte> to;
    const MemoryRegion* region;  // Its fetch's plan holds it.
    RemotePlace from;
    std::uintptr_t token;  // Of its piece.
  };

  // A piece takes a read for each run of the payload that it touches.
  void Split(const FetchQueue::Asked& asked) {
    const std::shared_ptr<const ReadPlan> plan = reader_.PlanOf(asked.fetch->first);
    const std::uintptr_t token = first_token_ + reads_left_.size();
    std::size_t& reads = reads_left_.emplace_back();
    std::uint64_t offset = asked.piece.offset;
    std::size_t run = std::ranges::upper_bound(plan->run_ends, offset) - plan->run_ends.begin();
    for (std::span<std::byte> rest = asked.place; !rest.empty(); ++run, ++reads) {
      const std::size_t size = std::min(rest.size(), plan->run_ends[run] - offset);
      RemotePlace from = plan->places[run * reader_.remote_.size() + remote_index_];
      from.address += offset - (run == 0 ? 0 : plan->run_ends[run - 1]);
      unposted_.push_back({rest.first(size), &plan->target->regions[index_], from, token});
      rest = rest.subspan(size);
      offset += size;
    }
  }

  void Advance() {
    const base::Time start = base::Clock::now();
    for (; !unposted_.empty(); unposted_.pop_front()) {
      const Read& read = unposted_.front();
      if (!port_->TryRead(read.to, *read.region, read.from, read.token)) break;
    }
    std::array<std::uintptr_t, 64> room{};
    const auto ended = port_->Await(room, unposted_.empty() ? kLookInterval : kRetryInterval);
    for (const std::uintptr_t token : ended) --reads_left_.at(token - first_token_);
    stalled_ = ended.empty() ? stalled_ + (base::Clock::now() - start) : Duration::zero();
    if (stalled_ > reader_.times_.patience)
      throw PeerLost("no read has ended for " + base::FormatDuration(reader_.times_.patience));
  }

  PeerReader& reader_;
  Duration& stalled_;
  const std::size_t index_;
  const std::size_t remote_index_;
  std::array<std::byte, 1> probed_{};
  const MemoryRegion probe_region_;
  std::optional<Port> port_;

  std::deque<FetchQueue::Asked> asked_;
  std::deque<std::size_t> reads_left_;  // For each of those.
  std::uintptr_t first_token_ = 1;
  std::deque<Read> unposted_;
};

PeerReader::PeerReader(const Domains& domains, std::vector<RemoteDevice> remote,
                       std::string peer_name, Times times, const std::function<void()>& on_news)
    : remote_(std::move(remote)),
      peer_name_(std::move(peer_name)),
      times_(times),
      on_news_(on_news),
      queue_(on_news, kPieceBytes),
      rails_up_(domains.size()) {
  try {
    for (std::size_t i = 0; i < domains.size(); ++i) {
      ++running_;
      threads_.push_back(base::StartThread("tf-rdma-read", [this, domain = domains[i], i] {
        RunRail(domain, i);
        --running_;
        on_news_();
      }));
    }
  } catch (...) {
    Join();
    throw;
  }
}

PeerReader::~PeerReader() { Join(); }

void PeerReader::Join() {
  Stop();
  for (std::thread& thread : threads_) thread.join();
}

void PeerReader::Stop() {
  const base::MutexLock lock(mutex_);
  stopping_ = true;
  stopped_.notify_all();
  queue_.FailAll(PeerLost("its sender has gone"));
  queue_.SetPaused(true);
}

void PeerReader::Fetch(const OfferId& offer, ReadPlan plan, Payload target) {
  const base::MutexLock lock(mutex_);
  plans_[offer] = std::make_shared<const ReadPlan>(std::move(plan));
  queue_.Add({.id = offer}, offer.seq, target);
  if (rails_up_ == 0) queue_.FailAll(PeerLost(trouble_));
}

FetchQueue::Finished PeerReader::TakeFinished() {
  FetchQueue::Finished finished = queue_.TakeFinished();
  const base::MutexLock lock(mutex_);
  for (const auto& [offer, failure] : finished) plans_.erase(offer);
  return finished;
}

std::string PeerReader::trouble() const {
  const base::MutexLock lock(mutex_);
  return rails_up_ == 0 ? trouble_ : "";
}

std::shared_ptr<const ReadPlan> PeerReader::PlanOf(const OfferId& offer) const {
  const base::MutexLock lock(mutex_);
  return plans_.at(offer);
}

void PeerReader::RunRail(const std::shared_ptr<const Domain>& domain, std::size_t index) {
  std::optional<Duration> rest;  // Set while it is down.
  Duration stalled{0};
  while (rest ? Sleep(*rest) : queue_.AwaitPiece()) {
    try {
      Rail rail(*this, domain, index, stalled);
      if (rest) rail.Probe();
      if (std::exchange(rest, std::nullopt)) OnRailUp();
      rail.Pull();
    } catch (const std::exception& error) {
      if (!rest) {
        OnRailDown(fmt::format("RDMA from {} through {} does not work: {}", base::Quote(peer_name_),
                               base::Quote(domain->device().name), error.what()));
      }
      rest = rest ? std::min(2 * *rest, kLongestRest) : kFirstRest;
    }
  }
}

void PeerReader::OnRailDown(const std::string& why) {
  if (!stopping_ && warnings_.Allow()) base::Log(LogLevel::kWarning, "{}", why);
  const base::MutexLock lock(mutex_);
  trouble_ = why;
  if (--rails_up_ == 0) queue_.FailAll(PeerLost(why));
}

void PeerReader::OnRailUp() {
  const base::MutexLock lock(mutex_);
  ++rails_up_;
}

bool PeerReader::Sleep(Duration time) {
  base::MutexLock lock(mutex_);
  return !stopped_.wait_for(lock, time, [this] { return stopping_.load(); });
}

}  // namespace tensorferry::channel::rdma
