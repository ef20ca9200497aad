# tensorferry_proto(<target> STEMS <stem>... LINKS <library>... [GRPC])
#
# Builds the C++ of each <stem>.proto as a static library.
function(tensorferry_proto target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GRPC" "" "STEMS;LINKS")
  add_library(${target} STATIC)
  foreach(stem IN LISTS arg_STEMS)
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(options --cpp_out ${CMAKE_CURRENT_BINARY_DIR})
    if(arg_GRPC)
      list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
      list(APPEND options --grpc_out ${CMAKE_CURRENT_BINARY_DIR}
           --plugin protoc-gen-grpc=${GRPC_CPP_PLUGIN})
    endif()
    add_custom_command(OUTPUT ${outputs}
                       COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${options} ${stem}.proto
                       DEPENDS ${stem}.proto VERBATIM)
    target_sources(${target} PRIVATE ${outputs})
    list(TRANSFORM outputs PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
    list(APPEND generated ${outputs})
  endforeach()
  add_custom_target(${target}_sources DEPENDS ${generated})
  add_dependencies(${target} ${target}_sources)
  # Generated files share private names.
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${target} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PUBLIC ${arg_LINKS})
  target_compile_options(${target} PRIVATE -w)
endfunction()

tensorferry_proto(tensorferry_wire STEMS tensorferry/wire/v1/wire tensorferry/pipeline/v1/pipeline
                  tensorferry/report/v1/report LINKS protobuf::libprotobuf-lite)
tensorferry_proto(tensorferry_health STEMS grpc/health/v1/health LINKS protobuf::libprotobuf)
tensorferry_proto(tensorferry_rpc GRPC STEMS inference/inference tensorferry/gateway/v1/gateway
                  LINKS tensorferry_health PkgConfig::grpc)
# They only move pointers to the bytes, and optimising them takes long.
target_compile_options(tensorferry_rpc PRIVATE $<$<CONFIG:Release>:-O1>)
