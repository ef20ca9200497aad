tensorferry_suite(compatibility . LINKS tensorferry_pipeline)
target_compile_definitions(compatibility_test PRIVATE
                           TENSORFERRY_OLD_FILES="${CMAKE_CURRENT_SOURCE_DIR}/0.1.0")
