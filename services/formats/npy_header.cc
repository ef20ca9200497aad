#include "formats/npy_header.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <utility>

#include "base/text.h"
#include "formats/checks.h"

namespace tensorferry::formats {
namespace {

// NumPy itself has no "f1". It is what ml_dtypes' float8_e5m2, and no other type, is saved as.
constexpr auto kDescrs = std::to_array<std::pair<std::string_view, DType>>({
    {"b1", kBool},
    {"i1", kInt8},
    {"i2", kInt16},
    {"i4", kInt32},
    {"i8", kInt64},
    {"u1", kUInt8},
    {"u2", kUInt16},
    {"u4", kUInt32},
    {"u8", kUInt64},
    {"f1", kFloat8E5M2},
    {"f2", kFloat16},
    {"f4", kFloat32},
    {"f8", kFloat64},
    {"c8", kComplex64},
    {"c16", kComplex128},
});

std::string_view WhyNoTensor(std::string_view type) {
  switch (type.empty() ? '\0' : type.front()) {
    case 'O':
      return "pickled Python objects, which are never loaded; save a numeric array";
    case 'S':
    case 'U':
      return "strings; save a numeric array";
    case 'M':
    case 'm':
      return "dates or durations; save array.view('int64')";
    case 'V':
      return "raw bytes of no stated type, which is how NumPy saves bfloat16 and most float8 "
             "types; save it as .safetensors";
    case 'f':
    case 'c':
      return "long doubles, whose layout depends on the machine; save it as float64 or complex128";
    default:
      return "elements of an unknown type";
  }
}

// The little of Python's literal syntax that a header uses.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool Accept(std::string_view token) {
    SkipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Fail(base::Quote(token));
  }

  void ExpectEnd() {
    SkipSpace();
    if (!rest_.empty()) Fail("its end");
  }

  std::string_view String() {
    const std::string_view quote = Accept("'") ? "'" : (Accept("\"") ? "\"" : "");
    const std::size_t end = rest_.find(quote);
    if (quote.empty() || end == std::string_view::npos) Fail("a quoted string");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool Bool() {
    if (Accept("True")) return true;
    if (!Accept("False")) Fail("True or False");
    return false;
  }

  std::uint64_t Extent() {
    SkipSpace();
    std::uint64_t number = 0;
    const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (parsed.ec != std::errc()) Fail("an extent from 0 to 2^63");
    rest_.remove_prefix(static_cast<std::size_t>(parsed.ptr - rest_.data()));
    Accept("L");  // Python 2 wrote its long integers so.
    return number;
  }

  // Calls `item` for each item up to `close`. A trailing comma is allowed.
  template <typename Item>
  void List(std::string_view open, std::string_view close, const Item& item) {
    Expect(open);
    while (!Accept(close)) {
      item();
      if (!Accept(",")) return Expect(close);
    }
  }

 private:
  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  [[noreturn]] void Fail(std::string_view expected) const {
    Refuse("its header is malformed: expected {} at {}", expected,
           rest_.empty() ? "its end" : base::Quote(rest_.substr(0, 24)));
  }

  std::string_view rest_;
};

void ReadType(Scanner& scanner, NpyHeader& header) {
  if (scanner.Accept("[")) {
    Refuse("it holds a structured array, which is not a tensor; save each field by itself");
  }
  const std::string_view descr = scanner.String();
  const std::string_view type = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::find_if(kDescrs.begin(), kDescrs.end(),
                                   [type](const auto& entry) { return entry.first == type; });
  if (found == kDescrs.end())
    Refuse("its dtype {} holds {}", base::Quote(descr), WhyNoTensor(type));
  header.dtype = found->second;
  header.big_endian = descr.starts_with('>');
}

}  // namespace

NpyHeader ParseNpyHeader(std::string_view text, std::string_view name) {
  NpyHeader header;
  Scanner scanner(text);
  std::set<std::string_view> missing = {"descr", "fortran_order", "shape"};
  scanner.List("{", "}", [&] {
    const std::string_view key = scanner.String();
    if (missing.erase(key) == 0) {
      Refuse("its header has the unknown or repeated key {}", base::Quote(key));
    }
    scanner.Expect(":");
    if (key == "descr") {
      ReadType(scanner, header);
    } else if (key == "fortran_order") {
      header.fortran_order = scanner.Bool();
    } else {
      scanner.List("(", ")", [&] { AddExtent(header.shape, scanner.Extent(), name); });
    }
  });
  scanner.ExpectEnd();
  if (!missing.empty()) Refuse("its header has no '{}'", *missing.begin());
  return header;
}

}  // namespace tensorferry::formats
