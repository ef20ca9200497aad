# tensorferry_layer(<name> [USES <layer>...] [LINKS <library>...])
#
# Builds the sources under lib/<name> as the static library tensorferry_<name>. Its headers are included as
# "<name>/file.h" through a directory that holds this layer alone, so including a layer that is
# not among USES fails to compile.
function(tensorferry_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;LINKS")
  set(source_dir ${PROJECT_SOURCE_DIR}/lib/${name})
  set(include_dir ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${include_dir})
  file(CREATE_LINK ${source_dir} ${include_dir}/${name} SYMBOLIC)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${source_dir}/*.cc ${source_dir}/*.h)
  list(FILTER sources EXCLUDE REGEX "/lib/device/cuda/") # Only with the CUDA Toolkit.
  list(TRANSFORM arg_USES PREPEND tensorferry_)

  add_library(tensorferry_${name} STATIC ${sources})
  set_target_properties(tensorferry_${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(tensorferry_${name} PUBLIC ${include_dir}
                             ${PROJECT_SOURCE_DIR}/lib/include)
  target_link_libraries(tensorferry_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LINKS})
endfunction()
