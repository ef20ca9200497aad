if(NOT with_cuda)
  return()
endif()

tensorferry_suite(gpu . LINKS conformance_cases fault_support ${CMAKE_DL_LIBS})
target_compile_definitions(gpu_test PRIVATE CUDA_INCLUDE_DIR="${TENSORFERRY_CUDA_INCLUDE_DIR}")
add_dependencies(gpu_test cuda_stand_in)
