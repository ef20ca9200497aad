#include "diagnostics/soak/pattern.h"

#include <fmt/core.h>

#include <iterator>
#include <sstream>

namespace tensorferry::diagnostics::soak {
namespace {

constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;

}  // namespace

std::string PatternSpec::Encode() const { return fmt::format("{} {} {}", seed, words, ticket); }

PatternSpec PatternSpec::Decode(const std::string& meta) {
  PatternSpec pattern;
  std::istringstream fields(meta);
  (fields >> pattern.seed >> pattern.words).ignore();
  pattern.ticket.assign(std::istreambuf_iterator<char>(fields), {});
  return pattern;
}

void Fill(const PatternSpec& pattern, std::uint64_t* words) {
  const std::uint64_t count = pattern.words;
  for (std::uint64_t i = 0, value = pattern.seed; i < count; ++i, value += kStep) words[i] = value;
}

std::vector<TensorRef> SplitIntoTensors(const PatternSpec& pattern, const std::uint64_t* words) {
  const std::uint64_t parts = 1 + pattern.seed % 5;
  std::vector<TensorRef> tensors;
  for (std::uint64_t i = 0; i < parts; ++i) {
    const std::uint64_t begin = pattern.words * i / parts;
    const std::uint64_t end = pattern.words * (i + 1) / parts;
    tensors.push_back(
        {std::to_string(i), words + begin, kUInt64, {static_cast<std::int64_t>(end - begin)}});
  }
  return tensors;
}

bool IsIntact(const Message& message) {
  const PatternSpec pattern = PatternSpec::Decode(message.meta());
  std::uint64_t expected = pattern.seed;
  std::uint64_t difference = 0;
  for (const Tensor& tensor : message.tensors()) {
    const auto* words = static_cast<const std::uint64_t*>(tensor.data());
    const std::uint64_t count = tensor.nbytes() / sizeof *words;
    for (std::uint64_t i = 0; i < count; ++i, expected += kStep) difference |= words[i] ^ expected;
  }
  return difference == 0 && pattern.words != 0 &&
         message.nbytes() == pattern.words * sizeof expected;
}

}  // namespace tensorferry::diagnostics::soak
