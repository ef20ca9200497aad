#include "memory/segment.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <cerrno>
#include <optional>
#include <utility>

#include "base/text.h"
#include "memory/chores.h"
#include "memory/mapping.h"
#include "memory/pinner.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// Two threads, so that memory comes back while a long pin is under way.
struct Background {
  Chores pinning{"tf-pin"};
  Chores unmapping{"tf-unmap"};
};

std::atomic<std::uint64_t> last_id{0};

}  // namespace

// The mapping goes last, so that it, and not the close under the fork guard, frees the file.
struct Segment::Resources {
  Mapping mapping;
  base::Fd file;
  std::optional<Pin> pin;
  std::atomic<bool> dropped{false};
};

std::shared_ptr<Segment> Segment::Adopt(base::Fd file, std::uint64_t id, Tier tier) {
  struct stat info {};
  if (::fstat(file.get(), &info) != 0 || !S_ISREG(info.st_mode) || info.st_size <= 0) {
    throw Corrupt(fmt::format("segment {} is not a regular file with contents", id));
  }
  const auto size = static_cast<std::uint64_t>(info.st_size);
  std::shared_ptr<Segment> segment(new Segment(std::move(file), id, size, tier));
  segment->resources_->file.Reset();
  return segment;
}

std::shared_ptr<Segment> Segment::Own(base::Fd file, std::uint64_t size, Tier tier) {
  return std::shared_ptr<Segment>(new Segment(std::move(file), ++last_id, size, tier));
}

void Segment::AwaitDropped() { base::PerProcess<Background>().unmapping.Await(); }

Segment::Segment(base::Fd file, std::uint64_t id, std::uint64_t size, Tier tier)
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
}

Segment::~Segment() {
  if (birthplace_.inherited()) return;
  resources_->dropped = true;
  base::PerProcess<Background>().unmapping.Post([resources = std::move(resources_)] {});
}

int Segment::fd() const { return resources_->file.get(); }

void Segment::PinOwn(std::uint64_t budget, const std::atomic<bool>& abandon) {
  resources_->pin.emplace(PinRequest{
      .range = {data_, size_}, .owner = Owner::kOwn, .budget = budget, .abandon = &abandon});
}

void Segment::PinPeersInBackground(std::uint64_t budget) {
  PinRequest request{.range = {data_, size_},
                     .owner = Owner::kPeer,
                     .budget = budget,
                     .abandon = &resources_->dropped};
  base::PerProcess<Background>().pinning.Post([request, weak = std::weak_ptr(resources_)] {
    const auto resources = weak.lock();
    if (resources && !resources->dropped && !resources->pin) resources->pin.emplace(request);
  });
}

void Segment::Discard() {
  resources_->pin.reset();
  // Where this is not supported, the pages go with the last mapping.
  TEMP_FAILURE_RETRY(
      ::fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size_)));
}

}  // namespace tensorferry::memory
