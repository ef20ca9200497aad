tensorferry_suite(config . LINKS nlohmann_json::nlohmann_json)
target_compile_definitions(config_test PRIVATE TENSORFERRY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
