cmake_minimum_required(VERSION 3.25)
project(tensorferry VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Tensor transport for disaggregated inference")

option(TENSORFERRY_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TENSORFERRY_PYTHON "Build the Python package" OFF)

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layer.cmake)

add_subdirectory(proto)
add_subdirectory(lib)
add_subdirectory(services)
if(TENSORFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
include(cmake/Targets.cmake)
include(cmake/Precompiled.cmake)
