#include "transport/keys.h"

#include <fmt/core.h>
#include <zmq.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <sstream>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::transport {
namespace {

using Z85 = std::array<char, 41>;

void RequireCurve(bool succeeded) {
  if (!succeeded) throw ConfigError("this build of libzmq has no CURVE");
}

KeyPair PairOf(const Key& secret) {
  KeyPair pair{.secret = secret};
  Z85 secret_text{};
  Z85 public_text{};
  zmq_z85_encode(secret_text.data(), secret.data(), secret.size());
  RequireCurve(zmq_curve_public(public_text.data(), secret_text.data()) == 0);
  zmq_z85_decode(pair.public_key.data(), public_text.data());
  return pair;
}

std::string ReadSmallFile(const char* setting, const std::string& path) {
  std::string text(kMiB, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.eof()) {
    const int error = file ? EFBIG : errno;
    throw ConfigError(fmt::format("{}: cannot read {}: {}", setting, base::Quote(path),
                                  base::FormatErrno(error)));
  }
  text.resize(file.gcount());
  return text;
}

// The keys of a file, which must all be of one `kind`. No error quotes a line, which may be secret.
std::vector<Key> ReadKeys(const char* setting, const std::string& path, std::string_view kind) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string text = ReadSmallFile(setting, path);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');

  std::vector<Key> keys;
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    std::istringstream words(line.substr(0, line.find('#')));
    std::string first;
    std::string hex;
    std::string extra;
    if (!(words >> first)) continue;
    words >> hex >> extra;
    const auto key = KeyFromHex(hex);
    if (first != kind || !key || !extra.empty()) {
      const bool other_kind = first != kind && (first == "secret" || first == "public");
      throw ConfigError(fmt::format("{}: {}, line {}: expected `{}` and 64 hexadecimal digits{}",
                                    setting, base::Quote(path), number, kind,
                                    other_kind ? ", but this is a " + first + " key" : ""));
    }
    keys.push_back(*key);
  }
  if (keys.empty())
    throw ConfigError(fmt::format("{}: {} holds no {} key", setting, base::Quote(path), kind));
  return keys;
}

}  // namespace

std::string ToHex(const Key& key) {
  std::string hex;
  for (const std::uint8_t byte : key) hex += fmt::format("{:02x}", byte);
  return hex;
}

std::optional<Key> KeyFromHex(std::string_view hex) {
  Key key{};
  if (hex.size() != 2 * key.size()) return std::nullopt;
  for (std::size_t i = 0; i < key.size(); ++i) {
    const char* digits = hex.data() + 2 * i;
    if (std::from_chars(digits, digits + 2, key[i], 16).ptr != digits + 2) return std::nullopt;
  }
  return key;
}

KeyPair KeyPair::Generate() {
  Z85 secret_text{};
  Z85 public_text{};
  RequireCurve(zmq_curve_keypair(public_text.data(), secret_text.data()) == 0);
  Key secret{};
  zmq_z85_decode(secret.data(), secret_text.data());
  return PairOf(secret);
}

std::optional<Keys> Keys::Load(const Config& config) {
  if (config.curve_key.empty()) return std::nullopt;
  const auto secrets = ReadKeys("curve.key", config.curve_key, "secret");
  if (secrets.size() > 1) {
    throw ConfigError(fmt::format("curve.key: {} holds {} keys, and must hold one",
                                  base::Quote(config.curve_key), secrets.size()));
  }
  Keys keys{.own = PairOf(secrets.front())};
  keys.allowed.push_back(keys.own.public_key);
  for (const Key& key : ReadKeys("curve.allow", config.curve_allow, "public")) {
    if (!keys.Allows(key)) keys.allowed.push_back(key);
  }
  return keys;
}

bool Keys::Allows(const Key& key) const {
  return std::find(allowed.begin(), allowed.end(), key) != allowed.end();
}

}  // namespace tensorferry::transport
