tensorferry_suite(cli . LINKS tensorferry_formats tensorferry_endpoint nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE TENSORFERRY_PROGRAM="$<TARGET_FILE:tensorferry_cli>"
                           TENSORFERRY_VERSION="${PROJECT_VERSION}")
add_dependencies(cli_test tensorferry_cli)
if(with_cuda)
  target_compile_definitions(cli_test PRIVATE TENSORFERRY_STAND_IN="${PROJECT_BINARY_DIR}/stand-in")
  add_dependencies(cli_test cuda_stand_in)
endif()

add_test(NAME Soak.PassesOverASlowLinkBetweenNamespaces
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/soak_across_namespaces.sh 500mbit
                 $<TARGET_FILE:tensorferry_cli> --duration 10s --fault-interval 700ms --max-size 16MiB)
set_tests_properties(Soak.PassesOverASlowLinkBetweenNamespaces PROPERTIES
                     LABELS cli TIMEOUT 300 SKIP_RETURN_CODE 77)
