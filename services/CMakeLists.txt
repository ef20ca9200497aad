include(GNUInstallDirs)

# The parsers take bytes and do no I/O, so that tests and fuzzers can link them alone.
file(GLOB format_sources CONFIGURE_DEPENDS formats/*.cc formats/*.h)
add_library(tensorferry_formats STATIC ${format_sources})
# Of the protocol layer they need only the limits, which are constants.
target_include_directories(tensorferry_formats PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
                           PRIVATE $<TARGET_PROPERTY:tensorferry_protocol,INCLUDE_DIRECTORIES>)
target_link_libraries(tensorferry_formats PUBLIC tensorferry_config
                      PRIVATE nlohmann_json::nlohmann_json)

# The gateway is a library of its own, so that unit tests can link it without the commands.
file(GLOB_RECURSE gateway_sources CONFIGURE_DEPENDS gateway/*.cc gateway/*.h)
add_library(tensorferry_gateway STATIC ${gateway_sources})
target_include_directories(tensorferry_gateway PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(tensorferry_gateway PRIVATE TENSORFERRY_VERSION="${PROJECT_VERSION}")
# The full protobuf comes before the lite one, so that one copy of their common part is used.
target_link_libraries(tensorferry_gateway PUBLIC protobuf::libprotobuf tensorferry_rpc
                      ${GRPC_REFLECTION} tensorferry_pipeline
                      PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::xxhash
                      PkgConfig::gnutls PkgConfig::microhttpd)

# Commands register themselves, so their objects must not pass through a static library.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.cc *.h)
list(REMOVE_ITEM cli_sources ${format_sources} ${gateway_sources})
add_library(tensorferry_commands OBJECT ${cli_sources})
target_compile_definitions(tensorferry_commands PRIVATE TENSORFERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorferry_commands PUBLIC protobuf::libprotobuf tensorferry_gateway
                      tensorferry_formats CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::zmq)
set_target_properties(tensorferry_commands PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS cli_sources)
  # As one file, they would take the longest of all to compile, on one core.
  if(source MATCHES "/services/diagnostics/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP diagnostics)
  else()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP tools)
  endif()
endforeach()

add_executable(tensorferry_cli)
set_target_properties(tensorferry_cli PROPERTIES OUTPUT_NAME tensorferry)
target_link_libraries(tensorferry_cli PRIVATE tensorferry_commands)
if(SKBUILD)
  install(TARGETS tensorferry_cli DESTINATION tensorferry/bin COMPONENT python)
else()
  install(TARGETS tensorferry_cli)
endif()
