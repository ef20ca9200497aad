#include "formats/detect.h"

#include <array>
#include <filesystem>

#include "formats/npy.h"
#include "formats/safetensors.h"

namespace tensorferry::formats {
namespace {

// What is often given in place of a tensor file: how it starts, and what to do.
constexpr auto kMistakes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"PK\x03\x04",
     "a zip archive, such as .npz or a torch checkpoint; unzip a .npz and give its .npy files, or "
     "save the tensors as .safetensors"},
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
    {"GGUF", "a GGUF file; convert it to .safetensors"},
});

}  // namespace

Contents ParseFile(Bytes file, const std::string& path) {
  if (file.empty()) Refuse("it is empty");
  const std::string_view text = TextOf(file);
  // A .safetensors file starts with a length, which may look like anything, and then a brace.
  const bool has_brace = text.size() > 8 && text[8] == '{';
  for (const auto& [magic, advice] : kMistakes) {
    if (text.starts_with(magic) && !has_brace) Refuse("it is {}", advice);
  }
  const std::filesystem::path name(path);
  if (text.starts_with(kNpyMagic) || name.extension() == ".npy") return ParseNpy(file, name.stem());
  return ParseSafetensors(file);
}

}  // namespace tensorferry::formats
