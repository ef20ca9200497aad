# A stage in C++, which the Python tests run.
add_executable(threads_stage threads_stage.cc)
target_link_libraries(threads_stage PRIVATE tensorferry::tensorferry)
