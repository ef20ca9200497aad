file(GLOB model_sources CONFIGURE_DEPENDS model/*.cc model/*.h)
add_library(simulator STATIC ${model_sources})
target_include_directories(simulator PUBLIC ..)
target_link_libraries(simulator PUBLIC tensorferry_channel)
# Unlike other tests, this one is worth more the faster it runs.
target_compile_options(simulator PRIVATE $<$<CONFIG:Release>:-O2>)
target_compile_definitions(simulator INTERFACE
                           SIMULATION_QUICK_SHARE=$<IF:$<CONFIG:Release>,3000,100>)

tensorferry_suite(simulation . LINKS simulator)
