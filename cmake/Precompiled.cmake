# Parsing the same library headers again is half of what a file costs to compile or to lint.
# They also hide a missing #include, so the debug preset goes without them.
option(TENSORFERRY_PCH "Precompile the standard and third-party headers" OFF)
if(NOT TENSORFERRY_PCH)
  return()
endif()

# tensorferry_precompile(<name> HEADERS <header>... LINKS <library>... [OPTIONS <flag>...]
#                        FOR <target>...)
function(tensorferry_precompile name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LINKS;OPTIONS;FOR")
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE ${arg_LINKS})
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
  target_precompile_headers(${name} PRIVATE ${arg_HEADERS})
  add_dependencies(lint_inputs ${name})
  foreach(target IN LISTS arg_FOR)
    target_precompile_headers(${target} REUSE_FROM ${name})
  endforeach()
endfunction()

set(common_headers
    <algorithm> <array> <atomic> <chrono> <condition_variable> <deque> <filesystem> <functional>
    <list> <map> <memory> <mutex> <optional> <set> <span> <string> <thread> <unordered_map>
    <unordered_set> <variant> <vector> <fmt/core.h>)

tensorferry_targets(layers ${PROJECT_SOURCE_DIR}/lib)
list(FILTER layers EXCLUDE REGEX "^_core$|^nanobind") # Python.h must come first.
tensorferry_targets(services ${PROJECT_SOURCE_DIR}/services)
list(REMOVE_ITEM services tensorferry_cli) # It has no source of its own.
tensorferry_precompile(product_headers HEADERS ${common_headers} LINKS fmt::fmt
                       FOR ${layers} ${services})

if(TENSORFERRY_TESTS)
  find_package(GTest REQUIRED)
  tensorferry_targets(suites ${PROJECT_SOURCE_DIR}/tests)
  list(FILTER suites INCLUDE REGEX "_test$|_cases$|^test_support$")
  get_directory_property(test_options DIRECTORY ${PROJECT_SOURCE_DIR}/tests COMPILE_OPTIONS)
  tensorferry_precompile(test_headers
                         HEADERS ${common_headers} <fstream> <future> <random> <gmock/gmock.h>
                         LINKS fmt::fmt GTest::gmock OPTIONS ${test_options} FOR ${suites})
endif()
