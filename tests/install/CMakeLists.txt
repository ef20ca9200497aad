# The test builds its own copies. These give the examples our warnings, and clang-tidy.
foreach(example quickstart upper)
  add_executable(${example} ${PROJECT_SOURCE_DIR}/docs/examples/${example}.cc)
  target_link_libraries(${example} PRIVATE tensorferry::tensorferry)
endforeach()

add_test(NAME Install.AnotherProjectUsesThePackage
         COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(Install.AnotherProjectUsesThePackage PROPERTIES
                     LABELS install TIMEOUT 180
                     ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")

foreach(compiler g++ clang++)
  add_test(NAME Install.NoWarningFrom.${compiler}
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/warnings_test.sh ${compiler})
  set_tests_properties(Install.NoWarningFrom.${compiler} PROPERTIES LABELS install TIMEOUT 300)
endforeach()
