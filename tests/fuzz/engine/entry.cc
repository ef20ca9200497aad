// fuzzer TARGET [CORPUS_DIRECTORY | INPUT_FILE]... [-LIBFUZZER_FLAG=VALUE]...
//
// With no arguments, lists the targets.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>

#include "fuzz/targets/target.h"

namespace {

tensorferry::fuzz::Target chosen;

void WriteSeeds(const std::filesystem::path& corpus) {
  int count = 0;
  for (const std::string& seed : chosen.seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(++count)), std::ios::binary) << seed;
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const auto& target : tensorferry::fuzz::AllTargets()) {
    if (*argc == 1) {
      std::cout << target.name << '\n' << std::flush;
    } else if (target.name == (*argv)[1]) {
      chosen = target;
    }
  }
  if (*argc == 1) std::_Exit(0);
  if (chosen.run == nullptr) {
    std::cerr << "there is no target '" << (*argv)[1] << "'; with no arguments, this lists them\n";
    std::_Exit(2);
  }
  // libFuzzer reads the rest.
  (*argv)[1] = (*argv)[0];
  ++*argv;
  if (--*argc > 1 && std::filesystem::is_directory((*argv)[1])) WriteSeeds((*argv)[1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
