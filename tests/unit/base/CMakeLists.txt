tensorferry_suite(base . LINKS nlohmann_json::nlohmann_json)
target_compile_definitions(base_test PRIVATE TENSORFERRY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
