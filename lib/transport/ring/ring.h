#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/fd.h"

namespace tensorferry::transport {

// A stream of bytes in shared memory, from one writer to one reader. Neither trusts the other's
// counter to keep it inside the ring.
class Ring {
 public:
  // Zeroes are a valid, empty one, whose reader is not listening.
  struct Header {
    alignas(128) std::atomic<std::uint64_t> written;
    alignas(128) std::atomic<std::uint64_t> read;
    alignas(128) std::atomic<std::uint32_t> reader_waits;
    std::atomic<std::uint32_t> writer_waits;
  };

  // `capacity` is a power of two.
  Ring(Header& header, std::byte* data, std::uint64_t capacity)
      : header_(header), data_(data), capacity_(capacity) {}

  // The writer's. Write takes as much as fits, and returns how much that was.
  bool HasRoom(std::uint64_t bytes);
  std::size_t Write(std::string_view bytes);
  // After a write: whether the reader must be woken. It says so once.
  bool TakeReaderWait() { return Take(header_.reader_waits); }
  // Try to write once more after this.
  void WaitForRoom() { header_.writer_waits = 1; }

  // The reader's. Any thread may ask HasInput.
  bool HasInput() const { return header_.written != header_.read.load(std::memory_order_relaxed); }
  // Appends all that there is. False if the writer's counter is impossible.
  bool Read(std::string& bytes);
  bool TakeWriterWait() { return Take(header_.writer_waits); }
  // After asking to be woken, look once more.
  void WaitForInput(bool waits);

 private:
  static bool Take(std::atomic<std::uint32_t>& flag) { return flag != 0 && flag.exchange(0) != 0; }

  Header& header_;
  std::byte* const data_;
  const std::uint64_t capacity_;
  std::uint64_t own_ = 0;        // Written or read by this side.
  std::uint64_t read_seen_ = 0;  // By the writer.
};

// The two rings of one handoff socket: frames from the lender, and releases back. Each holds
// records, each after its 32-bit size. All but batches are protobufs.
class RingPair {
 public:
  // An empty file for them, or none and errno.
  static io::Fd MakeFile();
  // Null unless it is such a file, and can be mapped.
  static std::shared_ptr<RingPair> Map(const io::Fd& file);

  explicit RingPair(std::byte* memory);
  ~RingPair();
  RingPair(const RingPair&) = delete;
  RingPair& operator=(const RingPair&) = delete;

  Ring frames;
  Ring releases;

 private:
  std::byte* const memory_;
};

// Cuts what a ring carries into its records.
class RecordReader {
 public:
  // False if the stream is corrupt.
  bool Fill(Ring& ring);
  // The next whole one, which is valid until the next Fill.
  std::optional<std::string_view> Next();

 private:
  std::string bytes_;
  std::size_t at_ = 0;
};

template <typename Message>
void AppendRecord(const Message& message, std::string& bytes) {
  const auto size = static_cast<std::uint32_t>(message.ByteSizeLong());
  bytes.resize(bytes.size() + sizeof size + size);  // Once, so that a failure leaves no half.
  std::memcpy(bytes.data() + bytes.size() - size - sizeof size, &size, sizeof size);
  message.SerializeWithCachedSizesToArray(
      reinterpret_cast<std::uint8_t*>(bytes.data() + bytes.size() - size));
}

}  // namespace tensorferry::transport
