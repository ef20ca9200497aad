tensorferry_suite(metrics . LINKS tensorferry_metrics)
target_compile_definitions(metrics_test PRIVATE TENSORFERRY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
