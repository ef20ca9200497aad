# A project of its own, which knows Tensorferry only as an installed package.
cmake_minimum_required(VERSION 3.23)
project(consumer LANGUAGES CXX)

find_package(tensorferry 0.1 REQUIRED)
add_executable(quickstart ../../../docs/examples/quickstart.cc)
target_link_libraries(quickstart PRIVATE tensorferry::tensorferry)
add_executable(upper ../../../docs/examples/upper.cc)
target_link_libraries(upper PRIVATE tensorferry::tensorferry)
