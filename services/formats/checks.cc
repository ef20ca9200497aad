#include "formats/checks.h"

#include <bit>
#include <cstring>
#include <limits>

#include "base/text.h"
#include "protocol/limits.h"

namespace tensorferry::formats {

static_assert(std::endian::native == std::endian::little);

Bytes Take(Bytes& rest, std::uint64_t count, std::string_view what) {
  if (count > rest.size()) {
    Refuse("it is cut short: {} takes {} bytes, and only {} are left", what, count, rest.size());
  }
  const Bytes taken = rest.first(count);
  rest = rest.subspan(count);
  return taken;
}

std::uint64_t TakeNumber(Bytes& rest, std::size_t width, std::string_view what) {
  std::uint64_t number = 0;
  std::memcpy(&number, Take(rest, width, what).data(), width);
  return number;
}

void AddExtent(std::vector<std::int64_t>& shape, std::uint64_t extent, std::string_view tensor) {
  if (shape.size() == protocol::kMaxRank) {
    Refuse("tensor {} has more than the {} dimensions that a message allows", base::Quote(tensor),
           protocol::kMaxRank);
  }
  if (extent > static_cast<std::uint64_t>(std::numeric_limits<std::int64_t>::max())) {
    Refuse("tensor {}: its shape overflows 64 bits", base::Quote(tensor));
  }
  shape.push_back(static_cast<std::int64_t>(extent));
}

std::uint64_t CheckedSize(const TensorRef& tensor) {
  try {
    return ByteSize(tensor.dtype, tensor.shape);
  } catch (const InvalidArgument& error) {
    Refuse("tensor {}: {}", base::Quote(tensor.name), error.what());
  }
}

}  // namespace tensorferry::formats
