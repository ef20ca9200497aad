#include "formats/safetensors_header.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "formats/checks.h"
#include "protocol/limits.h"

namespace tensorferry::formats {
namespace {

using Json = nlohmann::json;

// Builds a Header from parse events. A document tree would take many times the header's size
// before anything could be checked.
class HeaderReader final : public Json::json_sax_t {
 public:
  // What the next value belongs to.
  enum class Place : std::uint8_t { kStart, kBareMetadata, kTop, kMetadata, kEntry, kList };

  static Header Read(std::string_view json, Place start) {
    HeaderReader reader(start);
    Json::sax_parse(json, &reader);
    return std::move(reader.header_);
  }

  bool start_object(std::size_t /*size*/) override {
    if (Ignoring()) return Nest(1);
    if (place_ == Place::kStart) return Enter(Place::kTop);
    if (place_ == Place::kBareMetadata || AtMetadata()) return Enter(Place::kMetadata);
    if (place_ != Place::kTop) return Unexpected("an object");
    // One more than a message holds, as an oversize header is stored in a tensor of its own.
    if (header_.entries.size() > protocol::kMaxTensors) {
      Refuse("it has more than the {} tensors that a message holds", protocol::kMaxTensors);
    }
    header_.entries.push_back({.name = key_});
    missing_ = {"data_offsets", "dtype", "shape"};
    return Enter(Place::kEntry);
  }

  bool end_object() override {
    if (nesting_ > 0) return Nest(-1);
    if (place_ == Place::kEntry && !missing_.empty()) {
      Refuse("tensor {} has no '{}'", base::Quote(entry().name), *missing_.begin());
    }
    return Enter(Place::kTop);
  }

  bool start_array(std::size_t /*size*/) override {
    if (Ignoring()) return Nest(1);
    if (place_ != Place::kEntry || key_ == "dtype") return Unexpected("a list");
    offsets_ = 0;
    return Enter(Place::kList);
  }

  bool end_array() override {
    if (nesting_ > 0) return Nest(-1);
    if (key_ == "data_offsets" && offsets_ != 2) return Unexpected("other than two numbers");
    return Enter(Place::kEntry);
  }

  bool key(std::string& key) override {
    if (nesting_ > 0) return true;
    key_ = key;
    bool repeated = false;
    if (place_ == Place::kEntry) {
      repeated = !Ignoring() && missing_.erase(key) == 0;
    } else {
      repeated = !(place_ == Place::kTop ? names_ : metadata_keys_).insert(key).second;
    }
    if (repeated) Refuse("its header has {} twice", base::Quote(key));
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == Place::kMetadata) {
      header_.metadata.emplace_back(key_, value);
    } else if (place_ == Place::kEntry && key_ == "dtype") {
      entry().dtype = value;
    } else {
      return Unexpected("a string");
    }
    return true;
  }

  bool number_unsigned(std::uint64_t value) override {
    if (place_ != Place::kList) return Unexpected("a number");
    if (key_ == "shape") {
      AddExtent(entry().shape, value, entry().name);
    } else {
      (offsets_++ == 0 ? entry().begin : entry().end) = value;
    }
    return true;
  }

  bool number_integer(std::int64_t /*value*/) override { return Unexpected("a negative number"); }
  bool number_float(double /*value*/, const std::string& text) override {
    return Unexpected("the number " + base::Quote(text));
  }
  bool null() override { return AtMetadata() || Unexpected("null"); }
  bool boolean(bool /*value*/) override { return Unexpected("a boolean"); }
  bool binary(Json::binary_t& /*value*/) override { return Unexpected("binary data"); }

  bool parse_error(std::size_t position, const std::string& token,
                   const Json::exception& /*error*/) override {
    Refuse("its header is not valid JSON in UTF-8: at byte {} of it, near {}", position,
           base::Quote(token));
  }

 private:
  explicit HeaderReader(Place start) : place_(start) {}

  HeaderEntry& entry() { return header_.entries.back(); }
  bool AtMetadata() const { return place_ == Place::kTop && key_ == kMetadataKey; }

  // The library passes over fields of a tensor that it does not know.
  bool Ignoring() const {
    return place_ == Place::kEntry && key_ != "dtype" && key_ != "shape" && key_ != "data_offsets";
  }

  bool Nest(int levels) {
    nesting_ += levels;
    return true;
  }

  bool Enter(Place place) {
    place_ = place;
    return true;
  }

  bool Unexpected(std::string_view what) {
    if (Ignoring()) return true;
    if (place_ == Place::kEntry || place_ == Place::kList) {
      Refuse("tensor {} has {} in its '{}'", base::Quote(entry().name), what, key_);
    }
    if (place_ == Place::kMetadata) {
      Refuse("its metadata {} is {}, and must be a string", base::Quote(key_), what);
    }
    Refuse("{} is {}, and must be an object",
           place_ == Place::kTop ? "its entry " + base::Quote(key_) : "its header", what);
  }

  Header header_;
  Place place_;
  std::string key_;
  int nesting_ = 0;  // Within a field that is ignored.
  int offsets_ = 0;
  std::set<std::string_view> missing_;
  std::set<std::string> names_;
  std::set<std::string> metadata_keys_;
};

std::string Quoted(const std::string& text) { return Json(text).dump(); }

}  // namespace

Header ParseHeader(std::string_view json) {
  return HeaderReader::Read(json, HeaderReader::Place::kStart);
}

std::optional<Metadata> ParseMetadata(std::string_view json) {
  try {
    return HeaderReader::Read(json, HeaderReader::Place::kBareMetadata).metadata;
  } catch (const Corrupt&) {
    return std::nullopt;
  }
}

std::string ToJson(const Metadata& metadata) {
  std::vector<std::string> members;
  members.reserve(metadata.size());
  for (const auto& [key, value] : metadata) members.push_back(Quoted(key) + ":" + Quoted(value));
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

std::string ToJson(const Header& header) {
  std::vector<std::string> members;
  if (!header.metadata.empty()) {
    members.push_back(fmt::format(R"("{}":{})", kMetadataKey, ToJson(header.metadata)));
  }
  for (const HeaderEntry& entry : header.entries) {
    members.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  Quoted(entry.name), entry.dtype, fmt::join(entry.shape, ","),
                                  entry.begin, entry.end));
  }
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

bool IsUtf8(const std::string& text) {
  try {
    Quoted(text);
    return true;
  } catch (const Json::type_error&) {
    return false;
  }
}

}  // namespace tensorferry::formats
