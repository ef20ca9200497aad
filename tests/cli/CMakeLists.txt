tensorferry_suite(cli . LINKS tensorferry_formats tensorferry_endpoint nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE TENSORFERRY_PROGRAM="$<TARGET_FILE:tensorferry_cli>"
                           TENSORFERRY_VERSION="${PROJECT_VERSION}")
add_dependencies(cli_test tensorferry_cli)
if(with_cuda)
  target_compile_definitions(cli_test PRIVATE TENSORFERRY_STAND_IN="${PROJECT_BINARY_DIR}/stand-in")
  add_dependencies(cli_test cuda_stand_in)
endif()
