# The test builds its own copy. This one gives the example our warnings, and clang-tidy.
add_executable(quickstart ${PROJECT_SOURCE_DIR}/docs/examples/quickstart.cc)
target_link_libraries(quickstart PRIVATE tensorferry::tensorferry)

add_test(NAME Install.AnotherProjectUsesThePackage
         COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(Install.AnotherProjectUsesThePackage PROPERTIES
                     LABELS install TIMEOUT 180
                     ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")
