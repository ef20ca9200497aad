find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cc core/*.h)
nanobind_add_module(_core NB_DOMAIN tensorferry NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_include_directories(_core PRIVATE .)
target_compile_definitions(_core PRIVATE TENSORFERRY_VERSION="${PROJECT_VERSION}")
# Without this, nanobind checks for the GIL at each change of a reference count.
target_compile_definitions(_core PRIVATE $<$<CONFIG:Release>:NDEBUG>)
target_link_libraries(_core PRIVATE tensorferry_pipeline Python::NumPy)
# Nothing of the library may meet another copy of it in the same process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

# The client reads the gateway's schema from this, so that it works with any release of protobuf.
set(package ${PROJECT_BINARY_DIR}/python/tensorferry)
set(schema ${PROJECT_SOURCE_DIR}/proto/tensorferry/gateway/v1/gateway.proto)
file(MAKE_DIRECTORY ${package})
add_custom_command(OUTPUT ${package}/gateway.binpb DEPENDS ${schema} VERBATIM
                   COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto
                           -o ${package}/gateway.binpb ${schema})
target_sources(_core PRIVATE ${package}/gateway.binpb)

if(SKBUILD)
  install(FILES ${package}/gateway.binpb DESTINATION tensorferry COMPONENT python)
  install(TARGETS _core DESTINATION tensorferry COMPONENT python)
  return()
endif()

# The build directory's python/ is the package, ready for PYTHONPATH.
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tensorferry
     tensorferry/*.py* tensorferry/_stage tensorferry/integrations)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tensorferry/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)
