# Stages in C++, which the Python tests run.
foreach(stage batch_stage counting_stage threads_stage)
  add_executable(${stage} ${stage}.cc)
  target_link_libraries(${stage} PRIVATE tensorferry::tensorferry)
endforeach()
