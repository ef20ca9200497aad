# The program again, with UCX among its benchmark's contenders. `./dev bench peers` builds it.
pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx)
if(ucx_FOUND)
  add_executable(tensorferry_with_ucx EXCLUDE_FROM_ALL via_ucx.cc)
  target_compile_options(tensorferry_with_ucx PRIVATE -O2)
  target_link_libraries(tensorferry_with_ucx PRIVATE tensorferry_commands PkgConfig::ucx)
endif()

# For `./dev bench instructions`.
add_executable(small_messages EXCLUDE_FROM_ALL small_messages.cc)
target_compile_options(small_messages PRIVATE -O2)
target_link_libraries(small_messages PRIVATE tensorferry)
