set(stem tensorferry/wire/v1/wire)
add_custom_command(
  OUTPUT ${stem}.pb.cc ${stem}.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${CMAKE_CURRENT_BINARY_DIR}
          ${stem}.proto
  DEPENDS ${stem}.proto
  VERBATIM)
add_library(tensorferry_wire STATIC ${stem}.pb.cc)
target_include_directories(tensorferry_wire SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tensorferry_wire PUBLIC protobuf::libprotobuf-lite)
target_compile_options(tensorferry_wire PRIVATE -w)
