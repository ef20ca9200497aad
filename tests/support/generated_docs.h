#pragma once

#include <string>

namespace tensorferry::testing {

// Checks the generated part of a page under docs/. With UPDATE_DOCS set, rewrites it first.
void ExpectGeneratedTable(const std::string& page, const std::string& table);

}  // namespace tensorferry::testing
