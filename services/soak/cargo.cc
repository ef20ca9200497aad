#include "soak/cargo.h"

#include <fmt/core.h>

#include <iterator>
#include <sstream>

namespace tensorferry::soak {
namespace {

constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;

}  // namespace

std::string Label::Encode() const { return fmt::format("{} {} {}", seed, words, ticket); }

Label Label::Decode(const std::string& meta) {
  Label label;
  std::istringstream fields(meta);
  (fields >> label.seed >> label.words).ignore();
  label.ticket.assign(std::istreambuf_iterator<char>(fields), {});
  return label;
}

void Fill(const Label& label, std::uint64_t* words) {
  const std::uint64_t count = label.words;
  for (std::uint64_t i = 0, value = label.seed; i < count; ++i, value += kStep) words[i] = value;
}

std::vector<TensorRef> Cut(const Label& label, const std::uint64_t* words) {
  const std::uint64_t parts = 1 + label.seed % 5;
  std::vector<TensorRef> tensors;
  for (std::uint64_t i = 0; i < parts; ++i) {
    const std::uint64_t begin = label.words * i / parts;
    const std::uint64_t end = label.words * (i + 1) / parts;
    tensors.push_back(
        {std::to_string(i), words + begin, kUInt64, {static_cast<std::int64_t>(end - begin)}});
  }
  return tensors;
}

bool IsIntact(const Message& message) {
  const Label label = Label::Decode(message.meta());
  std::uint64_t expected = label.seed;
  std::uint64_t difference = 0;
  for (const Tensor& tensor : message.tensors()) {
    const auto* words = static_cast<const std::uint64_t*>(tensor.data());
    const std::uint64_t count = tensor.nbytes() / sizeof *words;
    for (std::uint64_t i = 0; i < count; ++i, expected += kStep) difference |= words[i] ^ expected;
  }
  return difference == 0 && label.words != 0 && message.nbytes() == label.words * sizeof expected;
}

}  // namespace tensorferry::soak
