tensorferry_suite(io .)
target_compile_definitions(io_test PRIVATE TENSORFERRY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
