#pragma once

#include <string>
#include <string_view>

#include "formats/contents.h"

namespace tensorferry::formats {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Reads a .npy file of version 1, 2 or 3 as one tensor called `name`. An array in Fortran order or
// big-endian is converted into memory of its own. Throws Corrupt, naming the cause.
Contents ParseNpy(Bytes file, std::string name);

}  // namespace tensorferry::formats
