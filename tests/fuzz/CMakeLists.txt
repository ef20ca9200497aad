# Of the link layer they need one file, and building the rest would double the wait.
file(GLOB target_sources CONFIGURE_DEPENDS targets/*.cc targets/*.h)
add_library(fuzz_targets STATIC ${target_sources} ${PROJECT_BINARY_DIR}/layers/link/link/address.cc)
target_include_directories(fuzz_targets PUBLIC .. PRIVATE ${PROJECT_BINARY_DIR}/layers/link)
target_link_libraries(fuzz_targets PRIVATE tensorferry_protocol tensorferry_formats
                      PkgConfig::xxhash)

tensorferry_suite(fuzz . LINKS fuzz_targets)

# Only the fuzz preset has libFuzzer to link, but every build compiles this.
add_library(fuzz_entry OBJECT engine/entry.cc)
target_link_libraries(fuzz_entry PUBLIC fuzz_targets)
if(TENSORFERRY_SANITIZE MATCHES "fuzzer")
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
