#include "transport/ring/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "protocol/limits.h"

namespace tensorferry::transport {
namespace {

constexpr std::uint64_t kHeaderBytes = 4 * kKiB;
constexpr std::uint64_t kFrameRingBytes = 128 * kKiB;
constexpr std::uint64_t kReleaseRingBytes = 16 * kKiB;
constexpr std::uint64_t kPairBytes = kHeaderBytes + kFrameRingBytes + kReleaseRingBytes;

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace

bool Ring::HasRoom(std::uint64_t bytes) {
  // The reader's counter is on a line that it keeps writing, so it is read only when need be.
  if (own_ - read_seen_ + bytes > capacity_)
    read_seen_ = std::clamp<std::uint64_t>(header_.read, read_seen_, own_);
  return own_ - read_seen_ + bytes <= capacity_;
}

std::size_t Ring::Write(std::string_view bytes) {
  if (!HasRoom(bytes.size())) bytes = bytes.substr(0, capacity_ - (own_ - read_seen_));
  if (bytes.empty()) return 0;
  const std::uint64_t at = own_ & (capacity_ - 1);
  const std::size_t first = bytes.copy(reinterpret_cast<char*>(data_ + at), capacity_ - at);
  bytes.copy(reinterpret_cast<char*>(data_), capacity_, first);
  header_.written = own_ += bytes.size();
  return bytes.size();
}

bool Ring::Read(std::string& bytes) {
  const std::uint64_t size = header_.written - own_;
  if (size > capacity_) return false;
  const std::uint64_t at = own_ & (capacity_ - 1);
  const std::uint64_t first = std::min(size, capacity_ - at);
  bytes.reserve(bytes.size() + size);  // Both parts, or neither.
  bytes.append(reinterpret_cast<const char*>(data_ + at), first)
      .append(reinterpret_cast<const char*>(data_), size - first);
  header_.read = own_ += size;
  return true;
}

void Ring::WaitForInput(bool waits) {
  if ((header_.reader_waits != 0) != waits) header_.reader_waits = waits ? 1 : 0;
}

// Not in shm_dir, which may be full. Sealing it means that no peer can make it SIGBUS.
io::Fd RingPair::MakeFile() {
  io::Fd file = io::Fd::Open(
      [] { return ::memfd_create("tensorferry-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  const bool made = file && ::fallocate(file.get(), 0, 0, kPairBytes) == 0 &&
                    ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0;
  return made ? std::move(file) : io::Fd();
}

std::shared_ptr<RingPair> RingPair::Map(const io::Fd& file) {
  struct stat status {};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      status.st_size != kPairBytes)
    return nullptr;
  const base::ForkGuard guard;
  void* memory =
      ::mmap(nullptr, kPairBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  guard.AddMapping(memory, kPairBytes);
  return base::MakeProcessBound<RingPair>(static_cast<std::byte*>(memory));
}

RingPair::RingPair(std::byte* memory)
    : frames(reinterpret_cast<Ring::Header*>(memory)[0], memory + kHeaderBytes, kFrameRingBytes),
      releases(reinterpret_cast<Ring::Header*>(memory)[1], memory + kHeaderBytes + kFrameRingBytes,
               kReleaseRingBytes),
      memory_(memory) {}

RingPair::~RingPair() {
  const base::ForkGuard guard;
  guard.RemoveMapping(memory_);
  ::munmap(memory_, kPairBytes);
}

bool RecordReader::Fill(Ring& ring) {
  bytes_.erase(0, std::exchange(at_, 0));
  if (bytes_.empty() && bytes_.capacity() > kMiB) bytes_.shrink_to_fit();
  return ring.Read(bytes_) && bytes_.size() <= protocol::kMaxFrameBytes + kMiB;
}

std::optional<std::string_view> RecordReader::Next() {
  std::uint32_t size = 0;
  const std::string_view left = std::string_view(bytes_).substr(at_);
  if (left.size() < sizeof size) return std::nullopt;
  std::memcpy(&size, left.data(), sizeof size);
  if (left.size() - sizeof size < size) return std::nullopt;
  at_ += sizeof size + size;
  return left.substr(sizeof size, size);
}

}  // namespace tensorferry::transport
