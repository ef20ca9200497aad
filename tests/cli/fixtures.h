#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/contents.h"

namespace tensorferry::testing {

using Strings = std::vector<std::string>;

// Bytes with no short period.
std::string Noise(std::size_t size);

// Files as the libraries lay them out, made without the code under test.
std::string Safetensors(std::string header, std::string_view data = {});
std::string NpyWithHeader(std::string header, std::string_view data = {}, int version = 1);
std::string Npy(std::string_view descr, std::string_view shape, std::string_view data);
// A .safetensors file whose one tensor, `blob`, has `size` bytes.
std::string Blob(std::size_t size);

// "name dtype[shape] bytes" for each tensor, to compare.
Strings Summary(const formats::Contents& contents);

std::string ReadFile(const std::string& path);
void WriteFile(const std::string& path, std::string_view bytes);
Strings ListDirectory(const std::string& path);  // Sorted.

::testing::AssertionResult Contains(const std::string& text, std::string_view part);

// Whether ParseFile turns `file` down with a message that has `cause`.
::testing::AssertionResult Refuses(std::string_view file, const std::string& path,
                                   std::string_view cause);

}  // namespace tensorferry::testing
