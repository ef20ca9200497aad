#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "protocol/messages.h"

// A stream repeats a few shapes of message. So a descriptor can ask its receiver to keep what will
// repeat as a template, and later messages give only that one's number.
namespace tensorferry::protocol {

struct Template {
  std::uint32_t number = 0;  // 0: there is none.
  Layout layout;
  std::string channel;
  Duration ttl{0};
  bool has_checksum = false;
};

// The templates of one direction of a session. Both sides keep one, and add to it in the order of
// the entries.
class Templates {
 public:
  // The sender's. Find returns 0 if the message follows none, and Add the new number.
  std::uint32_t Find(const OutboundMessage& message);
  std::uint32_t Add(const OutboundMessage& message);
  // Numbers are not used again, so a late frame cannot mistake one template for another.
  void Clear() { slots_.clear(); }

  // The receiver's. Find returns null for a number that it does not have.
  const Template* Find(std::uint32_t number) const {
    const std::size_t slot = number % kSlots;
    return number != 0 && slot < slots_.size() && slots_[slot].number == number ? &slots_[slot]
                                                                                : nullptr;
  }
  const Template& Add(Template added);

 private:
  static constexpr std::size_t kSlots = 16;

  std::vector<Template> slots_;  // By number, modulo kSlots.
  std::uint32_t last_number_ = 0;
  std::size_t last_found_ = 0;
};

}  // namespace tensorferry::protocol
