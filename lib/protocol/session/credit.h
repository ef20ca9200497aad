#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tensorferry::protocol {

// Credit between one sender and one receiver. Both keep one; the receiver's `freed` counts are
// copied to the sender's.
//
// Small and medium messages each have a reserve beside the limit. Larger messages cannot take it,
// and do not count what is in it. So a message that fits in its reserve neither waits for a larger
// one, nor can keep that one out.
class Credit {
 public:
  enum SizeClass : std::uint8_t { kSmall, kMedium, kLarge };

  struct Amount {
    std::uint64_t bytes() const { return by_class[kSmall] + by_class[kMedium] + by_class[kLarge]; }

    std::array<std::uint64_t, 3> by_class{};
    std::uint64_t messages = 0;
  };

  // `limit` is the receiver's inbox.max.
  explicit Credit(std::uint64_t limit) : limit_(limit), reserve_(limit / 16) {}

  // One message larger than the limit passes when nothing is waiting outside the reserves.
  bool Admits(std::uint64_t cost) const;
  bool FitsReserve(std::uint64_t cost) const;
  // The receiver's check. It is looser, as descriptors need not go in the order of their credit.
  bool Tolerates(std::uint64_t cost) const;

  void Take(std::uint64_t cost) { Add(taken_, cost); }
  // Undoes a Take whose message was never sent.
  void Refund(std::uint64_t cost);
  void Free(std::uint64_t cost) { Add(freed_, cost); }
  // False if this is no news, or cannot be true.
  bool Update(const Amount& freed);

  const Amount& freed() const { return freed_; }
  Amount waiting() const;
  std::uint64_t waiting_messages() const { return taken_.messages - freed_.messages; }

 private:
  SizeClass ClassOf(std::uint64_t cost) const;
  void Add(Amount& amount, std::uint64_t cost) const;
  bool HasReserveFor(const Amount& waiting, std::uint64_t cost) const;

  const std::uint64_t limit_;
  const std::uint64_t reserve_;
  Amount taken_;
  Amount freed_;
};

}  // namespace tensorferry::protocol
