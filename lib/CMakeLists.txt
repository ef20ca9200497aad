tensorferry_layer(base LINKS spdlog::spdlog)
target_link_libraries(tensorferry_base PUBLIC fmt::fmt Threads::Threads)
tensorferry_layer(io USES base LINKS PkgConfig::xxhash)
tensorferry_layer(config USES io LINKS yaml-cpp)
add_subdirectory(metrics)
tensorferry_layer(memory USES config)
add_subdirectory(device)
tensorferry_layer(protocol USES base wire)
tensorferry_layer(transport USES config protocol LINKS PkgConfig::zmq)
tensorferry_layer(channel USES device transport LINKS OpenSSL::SSL ${CMAKE_DL_LIBS})
# Only its headers are needed: libfabric is loaded at run time.
find_path(TENSORFERRY_FABRIC_INCLUDE_DIR rdma/fabric.h REQUIRED)
target_include_directories(tensorferry_channel SYSTEM PUBLIC ${TENSORFERRY_FABRIC_INCLUDE_DIR})
tensorferry_layer(endpoint USES metrics device channel LINKS PkgConfig::xxhash)
tensorferry_layer(pipeline USES endpoint LINKS yaml-cpp nlohmann_json::nlohmann_json PkgConfig::xxhash)

if(TENSORFERRY_PYTHON)
  add_subdirectory(python)
endif()

# libtensorferry.so is every layer, behind the public headers.
set(layers base io config metrics memory device wire protocol transport channel endpoint pipeline)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:tensorferry_\\0>" OUTPUT_VARIABLE objects)
file(GLOB public_headers CONFIGURE_DEPENDS include/tensorferry/*.h)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)

add_library(tensorferry SHARED ${objects})
add_library(tensorferry::tensorferry ALIAS tensorferry)
target_sources(tensorferry PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
target_compile_features(tensorferry PUBLIC cxx_std_20)
target_link_libraries(tensorferry PRIVATE tensorferry_pipeline)
# It registers fork handlers and keeps per-process state, so dlclose must not unload it.
target_link_options(tensorferry PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(tensorferry PROPERTIES
                      LINKER_LANGUAGE CXX LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
