#include "endpoint/tensors/strings.h"

#include <fmt/core.h>

#include <bit>
#include <cstring>
#include <limits>

#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/error.h"

namespace tensorferry {
namespace {

static_assert(std::endian::native == std::endian::little);

[[noreturn]] void RefuseStrings(std::string_view name, std::string_view why) {
  throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(name), why));
}

std::string_view TakeBytes(std::string_view name, std::string_view& bytes, std::size_t count) {
  if (count > bytes.size()) RefuseStrings(name, "its strings end before they fill its shape");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

template <typename Number>
Number TakeNumber(std::string_view name, std::string_view& bytes) {
  Number number = 0;
  std::memcpy(&number, TakeBytes(name, bytes, sizeof number).data(), sizeof number);
  return number;
}

template <typename Number>
void AppendNumber(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

std::uint64_t CountStrings(std::string_view name, std::span<const std::int64_t> shape) {
  if (shape.size() > protocol::kMaxRank) RefuseStrings(name, "it has too many dimensions");
  try {
    return ByteSize(kUInt8, shape);
  } catch (const InvalidArgument& error) {
    RefuseStrings(name, error.what());
  }
}

}  // namespace

std::vector<std::int64_t> internal::TakeStringsShape(std::string_view name,
                                                     std::string_view& bytes) {
  const auto rank = TakeNumber<std::uint32_t>(name, bytes);
  if (rank > protocol::kMaxRank) RefuseStrings(name, "it has too many dimensions");
  std::vector<std::int64_t> shape(rank);
  for (std::int64_t& extent : shape) extent = TakeNumber<std::int64_t>(name, bytes);
  CountStrings(name, shape);
  return shape;
}

void internal::ReadStrings(std::string_view name, std::span<const std::int64_t> shape,
                           std::string_view bytes, std::vector<std::string_view>* values) {
  for (std::uint64_t left = CountStrings(name, shape); left > 0; --left) {
    const std::string_view value = TakeBytes(name, bytes, TakeNumber<std::uint32_t>(name, bytes));
    if (values != nullptr) values->push_back(value);
  }
  if (!bytes.empty()) RefuseStrings(name, "it has more strings than its shape holds");
}

std::string internal::StringsHeader(std::span<const std::int64_t> shape) {
  std::string bytes;
  AppendNumber(bytes, static_cast<std::uint32_t>(shape.size()));
  for (const std::int64_t extent : shape) AppendNumber(bytes, extent);
  return bytes;
}

TensorRef EncodeStrings(std::string name, const Strings& strings) {
  if (const std::uint64_t count = CountStrings(name, strings.shape);
      count != strings.values.size()) {
    RefuseStrings(name, fmt::format("it has {} strings, and its shape holds {}",
                                    strings.values.size(), count));
  }
  const auto bytes = std::make_shared<std::string>(internal::StringsHeader(strings.shape));
  for (const std::string_view value : strings.values) {
    if (value.size() > std::numeric_limits<std::uint32_t>::max())
      RefuseStrings(name, "a string has 4 GiB or more");
    AppendNumber(*bytes, static_cast<std::uint32_t>(value.size()));
    bytes->append(value);
  }
  return {.name = std::move(name),
          .data = bytes->data(),
          .dtype = kStrings,
          .shape = {std::ssize(*bytes)},
          .owner = bytes};
}

Strings DecodeStrings(const Tensor& tensor) {
  if (tensor.dtype() != kStrings) {
    RefuseStrings(tensor.name(), "it holds " + ToString(tensor.dtype()) + ", and not strings");
  }
  std::string_view bytes(static_cast<const char*>(tensor.data()), tensor.nbytes());
  Strings strings{internal::TakeStringsShape(tensor.name(), bytes)};
  internal::ReadStrings(tensor.name(), strings.shape, bytes, &strings.values);
  return strings;
}

}  // namespace tensorferry
