# The shared library, its headers, and what find_package(tensorferry) and pkg-config find.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
install(TARGETS tensorferry EXPORT tensorferry FILE_SET HEADERS)
install(EXPORT tensorferry NAMESPACE tensorferry:: FILE tensorferry-targets.cmake
        DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/tensorferry-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake DESTINATION ${package_dir})

# Its paths start from the file's own place, so the prefix can be chosen at install time, or moved.
set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${pkgconfig_dir}
           OUTPUT_VARIABLE relative_includedir)
configure_file(${CMAKE_CURRENT_LIST_DIR}/tensorferry.pc.in tensorferry.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
