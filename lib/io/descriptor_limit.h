#pragma once

#include <cstddef>
#include <string_view>

namespace tensorferry::io {

// How many more descriptors this process may open, counting no further than `enough`. It opens
// none, so it cannot make another thread run out.
std::size_t FreeDescriptors(std::size_t enough);

// Throws Exhausted, saying what cannot be done, unless `count` more descriptors may be opened.
void RequireDescriptors(std::size_t count, std::string_view what);

}  // namespace tensorferry::io
