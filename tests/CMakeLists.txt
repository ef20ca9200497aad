find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising test bodies costs much build time and buys nothing.
add_compile_options(-O0)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc support/*.h)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PRIVATE TENSORFERRY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC tensorferry_config GTest::gmock GTest::gtest)

# tensorferry_suite(<name> <directory> [LINKS <library>...])
#
# Builds <directory>/*.cc as the program <name>_test. Its tests carry the label <name>.
function(tensorferry_suite name directory)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "LINKS;WITHOUT")
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${directory}/*.cc)
  list(REMOVE_ITEM sources ${arg_WITHOUT})
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE test_support GTest::gtest_main ${arg_LINKS})
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${name} TIMEOUT 180)
endfunction()

get_target_property(with_cuda tensorferry_device INTERFACE_COMPILE_DEFINITIONS)

# Each directory with a CMakeLists.txt is a suite.
file(GLOB_RECURSE suites CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER suites EXCLUDE REGEX "/consumer/")
list(REMOVE_ITEM suites ${CMAKE_CURRENT_LIST_FILE})
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()

if(TENSORFERRY_MUTANTS)
  include(mutants.cmake)
endif()
