#include "transport/address.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/text.h"
#include "io/run_dir.h"
#include "protocol/layout.h"
#include "tensorferry/error.h"

namespace tensorferry::transport {
namespace {

constexpr std::string_view kLocal = "local://";
constexpr std::string_view kTcp = "tcp://";
constexpr std::string_view kKey = "?key=";
constexpr std::size_t kMaxHostBytes = 255;
constexpr std::size_t kKeyHexDigits = 64;

[[noreturn]] void Refuse(std::string_view text, std::string_view why) {
  throw InvalidArgument(fmt::format("{} is not an address: {}", base::Quote(text), why));
}

bool IsHostCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
         std::string_view(".-_:%*").find(c) != std::string_view::npos;
}

}  // namespace

void CheckEndpointName(std::string_view name) {
  protocol::CheckName("endpoint name", name);
  if (name.empty()) throw InvalidArgument("an endpoint's name cannot be empty");
  if (name.find("://") != std::string_view::npos) {
    throw InvalidArgument(
        fmt::format("{} is neither a name, which has no '://', nor an address such as "
                    "tcp://HOST:PORT or local://GROUP/NAME",
                    base::Quote(name)));
  }
}

Address Address::ParseTcp(std::string_view text) {
  if (!text.starts_with(kTcp)) Refuse(text, "expected tcp://HOST:PORT");
  Address address;
  std::string_view rest = text.substr(kTcp.size());
  if (const std::size_t at = rest.find(kKey); at != std::string_view::npos) {
    address.key = rest.substr(at + kKey.size());
    rest = rest.substr(0, at);
    if (address.key.size() != kKeyHexDigits ||
        address.key.find_first_not_of("0123456789abcdef") != std::string::npos) {
      Refuse(text, "a key is 64 lower-case hexadecimal digits");
    }
  }
  const bool bracketed = rest.starts_with('[');
  const std::size_t end = rest.find(bracketed ? ']' : ':');
  if (bracketed && end == std::string_view::npos) Refuse(text, "its ']' is missing");
  address.host = bracketed ? rest.substr(1, end - 1) : rest.substr(0, end);
  rest = end == std::string_view::npos ? "" : rest.substr(end + (bracketed ? 1 : 0));
  if (address.host.empty() || address.host.size() > kMaxHostBytes ||
      !std::all_of(address.host.begin(), address.host.end(), IsHostCharacter)) {
    Refuse(text, "expected a host name, an IPv4 address, or an IPv6 address in brackets");
  }
  if (!rest.empty()) {
    std::uint16_t port = 0;
    const auto [stop, error] = std::from_chars(rest.data() + 1, rest.data() + rest.size(), port);
    if (rest[0] != ':' || error != std::errc() || stop != rest.data() + rest.size()) {
      Refuse(text, "expected a port up to 65535 after the host (an IPv6 host goes in brackets)");
    }
    address.port = port;
  }
  return address;
}

Address Address::Parse(std::string_view text, std::string_view own_group) {
  if (text.starts_with(kTcp)) {
    Address address = ParseTcp(text);
    if (address.port.value_or(0) == 0) Refuse(text, "it needs the port that the peer has bound");
    if (address.host == "*") Refuse(text, "'*' is for listening");
    return address;
  }
  Address address{.group = std::string(own_group), .name = std::string(text)};
  if (text.starts_with(kLocal)) {
    const std::size_t slash = text.find('/', kLocal.size());
    if (slash == std::string_view::npos) Refuse(text, "expected local://GROUP/NAME");
    address.group = text.substr(kLocal.size(), slash - kLocal.size());
    address.name = text.substr(slash + 1);
    protocol::CheckName("group", address.group);
  }
  CheckEndpointName(address.name);
  return address;
}

std::string Address::ToString() const {
  if (is_local()) return std::string(kLocal) + group + '/' + name;
  std::string text(kTcp);
  text += host.find(':') == std::string::npos ? host : '[' + host + ']';
  if (port) text += ':' + std::to_string(*port);
  if (!key.empty()) text += std::string(kKey) + key;
  return text;
}

std::string NameStem(std::string_view group, std::string_view name) {
  const std::string both = fmt::format("{}:{}{}", group.size(), group, name);
  const XXH128_hash_t hash = XXH3_128bits(both.data(), both.size());
  return fmt::format("{}n{:016x}{:016x}", io::RunDir::kStemPrefix, hash.high64, hash.low64);
}

std::string InstanceStem(std::uint64_t instance) {
  return fmt::format("{}i{:016x}", io::RunDir::kStemPrefix, instance);
}

}  // namespace tensorferry::transport
