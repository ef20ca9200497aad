#include "diagnostics/soak/numbering.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "diagnostics/soak/traffic.h"

namespace tensorferry::diagnostics::soak {
namespace {

constexpr std::string_view kMark = "#";
constexpr std::size_t kMostStreamsKept = 1024;

}  // namespace

std::string Numbering::Key() const {
  std::string key = fmt::format("{}{:x} {:x} {:x}", kMark, rank, started, stream);
  for (const auto& [receiver, serial] : serials) key += fmt::format(" {:x} {:x}", receiver, serial);
  return key;
}

std::optional<Numbering> Numbering::FindIn(std::string_view text) {
  const std::size_t last = text.find(kMark);
  if (last == std::string_view::npos) return std::nullopt;
  std::istringstream fields(std::string(text.substr(last + kMark.size())));
  Numbering numbering;
  fields >> std::hex >> numbering.rank >> numbering.started >> numbering.stream;
  for (std::size_t receiver = 0; fields >> receiver;) fields >> numbering.serials[receiver];
  return numbering;
}

void StreamChecker::Note(const Numbering& numbering) {
  ProcessState& own = shared_.processes.at(rank_);
  const std::uint64_t serial = numbering.serials.at(rank_);
  // An older sender's first messages may have gone to the process that had this rank before.
  const std::uint64_t before = numbering.started > own.started ? 0 : serial - 1;
  std::uint64_t& last =
      last_.try_emplace({numbering.started, numbering.stream}, before).first->second;
  if (serial != last + 1) {
    throw Violation(fmt::format("{}: {} got send {} of {} from {} after send {}",
                                serial > last ? "a silent gap" : "a repeat", ProcessName(rank_),
                                serial, StreamName(numbering.stream), ProcessName(numbering.rank),
                                last));
  }
  last = serial;
  if (numbering.started == shared_.processes.at(numbering.rank).started)
    own.seen.at(numbering.rank).at(numbering.stream).Set(numbering.started, serial);

  if (last_.size() < kMostStreamsKept) return;
  // Forgets the streams of the first sender to have been replaced.
  for (const auto& [stream, ignored] : last_) {
    const std::uint64_t started = stream.first;
    if (std::ranges::any_of(shared_.processes,
                            [&](const ProcessState& rank) { return rank.started == started; }))
      continue;
    std::erase_if(last_, [&](const auto& entry) { return entry.first.first == started; });
    return;
  }
}

}  // namespace tensorferry::diagnostics::soak
