# The cases run twice: here from host memory, and in tests/gpu from a device's.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(conformance_cases OBJECT ${sources})
target_link_libraries(conformance_cases PUBLIC test_support tensorferry_endpoint)

tensorferry_suite(conformance host LINKS conformance_cases)
