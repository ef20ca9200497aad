# The public headers show no other library, so there is nothing else to find.
include(${CMAKE_CURRENT_LIST_DIR}/tensorferry-targets.cmake)
