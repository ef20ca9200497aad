file(GLOB target_sources CONFIGURE_DEPENDS targets/*.cc targets/*.h)
add_library(fuzz_targets STATIC ${target_sources})
target_include_directories(fuzz_targets PUBLIC ..)
target_link_libraries(fuzz_targets PRIVATE tensorferry_channel tensorferry_formats)

tensorferry_suite(fuzz . LINKS fuzz_targets)

# Only the fuzz preset has libFuzzer to link, but every build compiles this.
add_library(fuzz_entry OBJECT engine/entry.cc)
target_link_libraries(fuzz_entry PUBLIC fuzz_targets)
if(TENSORFERRY_SANITIZE MATCHES "fuzzer")
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
