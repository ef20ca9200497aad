#pragma once

#include <string>

#include "formats/contents.h"

namespace tensorferry::formats {

// Reads a .npy or .safetensors file, told apart by its first bytes. `path` only names a .npy
// file's tensor and picks the complaint about a file that is neither. Throws Corrupt.
Contents ParseFile(Bytes file, const std::string& path);

}  // namespace tensorferry::formats
