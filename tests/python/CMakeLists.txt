if(NOT TENSORFERRY_PYTHON)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
file(GLOB files CONFIGURE_DEPENDS */test_*.py)
# The tests in install/ need a wheel, so `./dev test-install` runs them.
list(FILTER files EXCLUDE REGEX "/install/[^/]*$")
foreach(file IN LISTS files)
  cmake_path(GET file STEM name)
  add_test(NAME python.${name} COMMAND Python::Interpreter -m pytest -q ${file})
  set_tests_properties(python.${name} PROPERTIES LABELS python TIMEOUT 900 COST 100 ENVIRONMENT
                       "PYTHONPATH=${PROJECT_BINARY_DIR}/python;BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()
