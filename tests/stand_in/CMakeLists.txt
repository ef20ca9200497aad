if(NOT with_cuda)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
add_library(cuda_stand_in SHARED ${sources})
target_include_directories(cuda_stand_in PRIVATE .. ${PROJECT_SOURCE_DIR}/lib) # For base/mutex.h.
target_include_directories(cuda_stand_in SYSTEM PRIVATE ${TENSORFERRY_CUDA_INCLUDE_DIR})
target_link_libraries(cuda_stand_in PRIVATE Threads::Threads)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in)
# ThreadSanitizer cannot see how glibc orders the freeing of other thread-local storage.
target_compile_options(cuda_stand_in PRIVATE -ftls-model=initial-exec)
# A gather is millions of interpreted instructions.
set_source_files_properties(ptx_run.cc PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all"
                            SKIP_UNITY_BUILD_INCLUSION ON)
