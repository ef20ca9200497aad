#include "memory/arena/segment.h"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/text.h"
#include "io/background_queue.h"
#include "memory/arena/mapping.h"
#include "memory/arena/trimmer.h"
#include "memory/pinning/pinner.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// Two threads, so that memory comes back while a long pin is under way.
struct Background {
  io::BackgroundQueue pinning{"tf-pin"};
  io::BackgroundQueue unmapping{"tf-unmap"};
};

struct LiveSegments {
  base::Mutex mutex;
  std::map<const std::byte*, const Segment*> by_address TF_GUARDED_BY(mutex);
  std::atomic<std::uint64_t> retained_bytes{0};
};

std::atomic<std::uint64_t> last_id{0};

// Smaller gaps between held parts are kept, because the kernel searches a file's locks one by one.
constexpr std::uint64_t kLeastFreedBytes = 256 * kKiB;

// Keeping a peer's segment open only saves copies and memory, so sockets and the application's
// files come first. A new descriptor has the lowest free number.
bool CanSpareDescriptor(int fd) {
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 && static_cast<rlim_t>(fd) < limit.rlim_cur / 2;
}

// The runs of whole pages that none of `held` touches.
std::vector<FileRange> GapsBetween(std::vector<FileRange> held, std::uint64_t size) {
  std::ranges::sort(held);
  held.push_back({size, size});
  std::vector<FileRange> gaps;
  std::uint64_t begin = 0;
  for (const FileRange range : held) {
    const std::uint64_t end = RoundDown(range.begin, PageSize());
    if (end >= begin + kLeastFreedBytes) gaps.push_back({begin, end});
    begin = std::max(begin, WholePages(range.end));
  }
  return gaps;
}

}  // namespace

// The mapping is destroyed last. Freeing the file is slow, and must not happen in close(), which
// runs under the fork guard.
struct Segment::Resources : std::enable_shared_from_this<Resources> {
  // The segments that did not fit pin.max, oldest first. Only the pinning thread uses it.
  struct OverBudget {
    std::list<std::weak_ptr<Resources>> segments;
  };

  Resources() = default;
  ~Resources() {
    SetRetained(0);
    const base::MutexLock lock(pin_mutex);
    Unpin();
  }
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;

  void SetRetained(std::uint64_t bytes) {
    base::PerProcess<LiveSegments>().retained_bytes += bytes - std::exchange(retained, bytes);
  }

  void Pin(const PinRequest& request) TF_REQUIRES(pin_mutex);
  void PinIfWanted();
  void Unpin() TF_REQUIRES(pin_mutex);
  static void PinThoseThatFit();
  Trimmer::Result Trim(std::uint64_t size);

  Mapping mapping;
  io::Fd file;
  // Whether `file` has a lock on which no other process relies, and which may therefore shrink.
  std::atomic<bool> has_own_lock{false};

  base::Mutex pin_mutex;
  std::optional<PinnedRange> pin TF_GUARDED_BY(pin_mutex);
  std::optional<PinRequest> wanted_pin TF_GUARDED_BY(pin_mutex);
  std::atomic<bool> stop_pinning{false};

  base::Mutex holds_mutex;
  std::list<FileRange> holds TF_GUARDED_BY(holds_mutex);
  bool abandoned TF_GUARDED_BY(holds_mutex) = false;

  // Only the trimmer's thread uses these.
  std::uint64_t retained = 0;
  std::vector<FileRange> freed;
};

void Segment::Resources::Pin(const PinRequest& request) {
  if (!pin.emplace(request).over_budget()) return;
  base::PerProcess<Background>().pinning.Post([weak = weak_from_this()] {
    base::PerProcess<OverBudget>().segments.push_back(weak);
    PinThoseThatFit();
  });
}

void Segment::Resources::PinIfWanted() {
  const base::MutexLock lock(pin_mutex);
  if (wanted_pin && !pin && !stop_pinning) Pin(*wanted_pin);
}

void Segment::Resources::Unpin() {
  wanted_pin.reset();
  if (!pin) return;
  pin.reset();
  if (Pinner::Get().has_been_over_budget())
    base::PerProcess<Background>().pinning.Post(PinThoseThatFit);
}

void Segment::Resources::PinThoseThatFit() {
  base::PerProcess<OverBudget>().segments.remove_if([](const std::weak_ptr<Resources>& weak) {
    const auto segment = weak.lock();
    if (!segment || segment->stop_pinning) return true;
    const base::MutexLock lock(segment->pin_mutex);
    if (!segment->wanted_pin) return true;
    return Pinner::Get().FitsBudget(*segment->wanted_pin) &&
           !segment->pin.emplace(*segment->wanted_pin).over_budget();
  });
}

Trimmer::Result Segment::Resources::Trim(std::uint64_t size) {
  std::vector<FileRange> held;
  {
    const base::MutexLock lock(holds_mutex);
    held.assign(holds.begin(), holds.end());
  }
  if (held.empty()) return Trimmer::Result::kFinished;
  {
    // Pages that are registered with a GPU would not be freed.
    const base::MutexLock lock(pin_mutex);
    Unpin();
  }
  std::uint64_t unheld = 0;
  std::uint64_t unlocked = 0;
  std::vector<FileRange> parts;
  if (has_own_lock) {
    for (const FileRange gap : GapsBetween(std::move(held), size)) {
      UnlockRange(file.get(), gap);
      unheld += gap.end - gap.begin;
      for (const FileRange part : UnlockedParts(file.get(), gap)) {
        if (!std::ranges::binary_search(freed, part)) PunchHole(file.get(), part);
        unlocked += parts.emplace_back(part).end - part.begin;
      }
    }
  }
  freed = std::move(parts);
  SetRetained(size - unheld);
  return unlocked < unheld ? Trimmer::Result::kBlocked : Trimmer::Result::kIdle;
}

Segment::Hold::Hold(std::shared_ptr<Segment> segment, std::uint64_t offset, std::uint64_t size)
    : segment_(std::move(segment)) {
  Resources& resources = *segment_->resources_;
  const base::MutexLock lock(resources.holds_mutex);
  range_ = resources.holds.insert(resources.holds.end(), {offset, offset + size});
}

Segment::Hold::~Hold() {
  if (segment_->fork_stamp_.inherited()) return;
  Resources& resources = *segment_->resources_;
  const base::MutexLock lock(resources.holds_mutex);
  resources.holds.erase(range_);
  if (resources.abandoned) Trimmer::Get().Wake();
}

// The lock that came with `file` lasts as long as a mapping of it does. So if this process cannot
// take a lock of its own, the whole segment stays protected.
std::shared_ptr<Segment> Segment::Adopt(io::Fd file, std::uint64_t id, Tier tier) {
  struct stat info {};
  if (::fstat(file.get(), &info) != 0 || !S_ISREG(info.st_mode) || info.st_size <= 0) {
    throw Corrupt(fmt::format("segment {} is not a regular file with contents", id));
  }
  const auto size = static_cast<std::uint64_t>(info.st_size);
  const bool keeps_file = CanSpareDescriptor(file.get());
  io::Fd reopened = keeps_file ? ReopenAndLock(file.get()) : io::Fd();
  const bool has_own_lock = static_cast<bool>(reopened);
  if (has_own_lock) file = std::move(reopened);
  std::shared_ptr<Segment> segment(new Segment(std::move(file), id, size, tier));
  segment->resources_->has_own_lock = has_own_lock;
  if (!keeps_file) segment->resources_->file.Reset();
  return segment;
}

std::shared_ptr<Segment> Segment::Own(io::Fd file, std::uint64_t size, Tier tier) {
  std::shared_ptr<Segment> segment(new Segment(std::move(file), ++last_id, size, tier));
  segment->resources_->has_own_lock = LockFile(segment->fd());
  return segment;
}

const Segment* Segment::Containing(const std::byte* address) {
  auto& live = base::PerProcess<LiveSegments>();
  const base::MutexLock lock(live.mutex);
  const auto after = live.by_address.upper_bound(address);
  if (after == live.by_address.begin()) return nullptr;
  const Segment* const segment = std::prev(after)->second;
  return std::less<>()(address, segment->data() + segment->size()) ? segment : nullptr;
}

std::uint64_t Segment::RetainedBytes() { return base::PerProcess<LiveSegments>().retained_bytes; }

void Segment::AwaitDropped() { base::PerProcess<Background>().unmapping.Await(); }

Segment::Segment(io::Fd file, std::uint64_t id, std::uint64_t size, Tier tier)
    : id_(id), size_(size), tier_(tier), resources_(base::MakeProcessBound<Resources>()) {
  resources_->mapping = Mapping::OfFile(file.get(), size);
  if (!resources_->mapping) {
    const int error = errno;
    throw Exhausted(fmt::format("cannot map a segment of {}: {}{}", base::FormatBytes(size),
                                base::FormatErrno(error),
                                error == ENOMEM ? ". Check ulimit -v and vm.max_map_count" : ""));
  }
  data_ = resources_->mapping.data();
  resources_->file = std::move(file);
  auto& live = base::PerProcess<LiveSegments>();
  const base::MutexLock lock(live.mutex);
  live.by_address[data_] = this;
}

Segment::~Segment() {
  if (fork_stamp_.inherited()) return;
  {
    auto& live = base::PerProcess<LiveSegments>();
    const base::MutexLock lock(live.mutex);
    live.by_address.erase(data_);
  }
  resources_->stop_pinning = true;
  base::PerProcess<Background>().unmapping.Post([resources = std::move(resources_)] {});
}

int Segment::fd() const { return resources_->file.get(); }

io::Fd Segment::OpenForPeer() {
  io::Fd file = ReopenAndLock(fd());
  if (!file) resources_->has_own_lock = false;
  return file;
}

void Segment::PinOwn(std::uint64_t budget, const OnPinned& on_pinned,
                     const std::atomic<bool>& abandon) {
  PinRequest request{{data_, size_}, Owner::kOwn, false, budget, &resources_->stop_pinning,
                     on_pinned};
  const base::MutexLock lock(resources_->pin_mutex);
  resources_->wanted_pin = request;
  request.abandon = &abandon;
  resources_->Pin(request);
}

void Segment::PinPeersInBackground(std::uint64_t budget) {
  {
    const base::MutexLock lock(resources_->pin_mutex);
    resources_->wanted_pin = {
        {data_, size_}, Owner::kPeer, false, budget, &resources_->stop_pinning};
  }
  base::PerProcess<Background>().pinning.Post([weak = std::weak_ptr(resources_)] {
    if (const auto resources = weak.lock()) resources->PinIfWanted();
  });
}

void Segment::FinishPinning() const { resources_->PinIfWanted(); }

void Segment::Discard() {
  const base::MutexLock lock(resources_->pin_mutex);
  resources_->Unpin();
  PunchHole(fd(), {0, size_});
}

void Segment::Abandon() {
  {
    const base::MutexLock lock(resources_->holds_mutex);
    if (resources_->holds.empty() || std::exchange(resources_->abandoned, true)) return;
  }
  resources_->stop_pinning = true;
  Trimmer::Get().Add([weak = std::weak_ptr(resources_), size = size_] {
    const auto resources = weak.lock();
    return resources ? resources->Trim(size) : Trimmer::Result::kFinished;
  });
}

}  // namespace tensorferry::memory
