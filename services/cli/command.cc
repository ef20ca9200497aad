#include "cli/command.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/text.h"

namespace tensorferry::cli {
namespace {

const Registration* newest = nullptr;

}  // namespace

std::optional<std::uint64_t> Invocation::Count(const std::string& name) const {
  if (!Has(name)) return std::nullopt;
  const std::string& text = Get(name);
  std::uint64_t count = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), count);
  if (count == 0 || parsed.ptr != text.data() + text.size()) {
    throw UsageError(
        fmt::format("{} takes a whole number from 1 up, not {}", name, base::Quote(text)));
  }
  return count;
}

Registration::Registration(Command (*describe)()) noexcept
    : describe_(describe), next_(std::exchange(newest, this)) {}

std::vector<Command> Registration::Commands() {
  std::vector<Command> commands;
  for (const Registration* one = newest; one != nullptr; one = one->next_) {
    commands.push_back(one->describe_());
  }
  std::sort(commands.begin(), commands.end(),
            [](const Command& a, const Command& b) { return a.name < b.name; });
  return commands;
}

}  // namespace tensorferry::cli
