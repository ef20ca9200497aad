# The shared library, its headers, and the package that find_package(tensorferry) finds.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
install(TARGETS tensorferry EXPORT tensorferry FILE_SET HEADERS)
install(EXPORT tensorferry NAMESPACE tensorferry:: FILE tensorferry-targets.cmake
        DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/tensorferry-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake DESTINATION ${package_dir})
