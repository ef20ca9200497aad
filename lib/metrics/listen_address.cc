#include "metrics/listen_address.h"

#include <fmt/core.h>
#include <netdb.h>

#include <array>
#include <charconv>
#include <memory>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::metrics {
namespace {

// A name with both kinds of address gives its IPv4 one, which every scraper can reach.
std::string NumericHost(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  int error = ::getaddrinfo(host.c_str(), nullptr, &hints, &found);
  if (error == 0) {
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
    const addrinfo* best = found;
    while (best != nullptr && best->ai_family != AF_INET) best = best->ai_next;
    if (best == nullptr) best = found;
    std::array<char, NI_MAXHOST> numeric{};
    error = ::getnameinfo(best->ai_addr, best->ai_addrlen, numeric.data(), numeric.size(), nullptr,
                          0, NI_NUMERICHOST);
    if (error == 0) {
      return best->ai_family == AF_INET ? numeric.data() : fmt::format("[{}]", numeric.data());
    }
  }
  throw ConfigError(fmt::format("metrics.listen: cannot resolve {}: {}", base::Quote(host),
                                ::gai_strerror(error)));
}

}  // namespace

ListenAddress ListenAddress::Resolve(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  std::uint16_t port = 0;
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const char* const end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, port);
  if (parsed.ec != std::errc() || parsed.ptr != end || host.empty() ||
      host.find_first_of(bracketed ? "[]/*" : "[]/*:") != std::string_view::npos) {
    throw ConfigError(
        fmt::format("metrics.listen: expected HOST:PORT, such as 127.0.0.1:9464, [::1]:9464 or "
                    "0.0.0.0:9464, not {}",
                    base::Quote(text)));
  }
  return {.host = NumericHost(std::string(host)), .port = port};
}

}  // namespace tensorferry::metrics
