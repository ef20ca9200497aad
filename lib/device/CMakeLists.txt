option(TENSORFERRY_CUDA "Use the CUDA Toolkit's headers, if they are found" ON)

tensorferry_layer(device USES memory)

# Only the headers are needed: the driver is loaded at run time, and nothing of CUDA is linked.
if(TENSORFERRY_CUDA)
  find_path(TENSORFERRY_CUDA_INCLUDE_DIR cudaTypedefs.h
            HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda /opt/cuda
            PATH_SUFFIXES include nvidia/cu13/include
            DOC "The directory with cuda.h, from CUDA Toolkit 11.3 or later")
endif()

if(TENSORFERRY_CUDA AND TENSORFERRY_CUDA_INCLUDE_DIR)
  message(STATUS "CUDA is on, with the headers in ${TENSORFERRY_CUDA_INCLUDE_DIR}")
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.h)
  target_sources(tensorferry_device PRIVATE ${cuda_sources})
  target_include_directories(tensorferry_device SYSTEM PUBLIC ${TENSORFERRY_CUDA_INCLUDE_DIR})
  target_compile_definitions(tensorferry_device PUBLIC TENSORFERRY_WITH_CUDA)
  target_link_libraries(tensorferry_device PRIVATE ${CMAKE_DL_LIBS})
elseif(TENSORFERRY_CUDA)
  message(STATUS "CUDA is off: no CUDA Toolkit was found (set CUDAToolkit_ROOT). "
                 "Host tensors and mlock are unaffected")
else()
  message(STATUS "CUDA is off, as TENSORFERRY_CUDA asks")
endif()
