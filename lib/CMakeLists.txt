tensorferry_layer(base LINKS spdlog::spdlog yaml-cpp PkgConfig::xxhash)
target_link_libraries(tensorferry_base PUBLIC fmt::fmt Threads::Threads)
add_subdirectory(metrics)
tensorferry_layer(memory USES base)
add_subdirectory(device)
tensorferry_layer(protocol USES base wire)
tensorferry_layer(link USES memory protocol LINKS PkgConfig::zmq PkgConfig::xxhash)
tensorferry_layer(endpoint USES metrics device link LINKS PkgConfig::xxhash)
tensorferry_layer(pipeline USES endpoint LINKS yaml-cpp nlohmann_json::nlohmann_json)

if(TENSORFERRY_PYTHON)
  add_subdirectory(python)
endif()

# libtensorferry.so is every layer, behind the public headers.
set(layers base metrics memory device wire protocol link endpoint pipeline)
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
