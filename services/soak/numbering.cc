#include "soak/numbering.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "soak/player.h"

namespace tensorferry::soak {
namespace {

constexpr std::string_view kMark = "#";
constexpr std::size_t kMostStreamsKept = 1024;

}  // namespace

std::string Numbering::Key() const {
  std::string key = fmt::format("{}{:x} {:x} {:x}", kMark, seat, born, stream);
  for (const auto& [receiver, serial] : serials) key += fmt::format(" {:x} {:x}", receiver, serial);
  return key;
}

std::optional<Numbering> Numbering::FindIn(std::string_view text) {
  const std::size_t mark = text.find(kMark);
  if (mark == std::string_view::npos) return std::nullopt;
  std::istringstream fields(std::string(text.substr(mark + kMark.size())));
  Numbering numbering;
  fields >> std::hex >> numbering.seat >> numbering.born >> numbering.stream;
  for (std::size_t receiver = 0; fields >> receiver;) fields >> numbering.serials[receiver];
  return numbering;
}

void StreamChecker::Note(const Numbering& numbering) {
  Seat& own = board_.seats.at(seat_);
  const std::uint64_t serial = numbering.serials.at(seat_);
  // An older sender's first messages may have gone to the process that had this seat before.
  const std::uint64_t before = numbering.born > own.born ? 0 : serial - 1;
  std::uint64_t& last = last_.try_emplace({numbering.born, numbering.stream}, before).first->second;
  if (serial != last + 1) {
    throw Violation(fmt::format("{}: {} got send {} of {} from {} after send {}",
                                serial > last ? "a silent gap" : "a repeat", PlayerName(seat_),
                                serial, StreamName(numbering.stream), PlayerName(numbering.seat),
                                last));
  }
  last = serial;
  if (numbering.born == board_.seats.at(numbering.seat).born)
    own.seen.at(numbering.seat).at(numbering.stream).Set(numbering.born, serial);

  if (last_.size() < kMostStreamsKept) return;
  // Forgets the streams of the first sender to have been replaced.
  for (const auto& [stream, ignored] : last_) {
    const std::uint64_t born = stream.first;
    if (std::ranges::any_of(board_.seats, [&](const Seat& seat) { return seat.born == born; }))
      continue;
    std::erase_if(last_, [&](const auto& entry) { return entry.first.first == born; });
    return;
  }
}

}  // namespace tensorferry::soak
