# `./dev test jitter` preloads this into every process of the tests.
add_library(jitter MODULE jitter.cc)
target_link_libraries(jitter PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(jitter PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
