# tensorferry_mutant(<name> <file> <code> <wrong code>)
#
# Builds the simulation as mutant_<name>, with a broken copy of lib/protocol/<file>. The linker
# takes the copy, and so never looks for the original in the layer's archive.
function(tensorferry_mutant name file code wrong_code)
  set(original ${PROJECT_SOURCE_DIR}/lib/protocol/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} sound)
  string(REPLACE "${code}" "${wrong_code}" broken "${sound}")
  if(broken STREQUAL sound)
    message(FATAL_ERROR "The mutant ${name} is stale: ${file} no longer has: ${code}")
  endif()
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "@broken@" @ONLY)
  add_executable(mutant_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc
                 $<TARGET_OBJECTS:simulation_test>)
  target_link_libraries(mutant_${name} PRIVATE simulator GTest::gtest_main)
  add_dependencies(mutants mutant_${name})
endfunction()

add_custom_target(mutants)
add_dependencies(mutants simulation_test)

tensorferry_mutant(release_frees_earlier_loans loans.cc
                   "outstanding_.lower_bound(range.first)" "outstanding_.begin()")
tensorferry_mutant(release_never_recalls session.cc "host_.Recall(id());" "")
tensorferry_mutant(resume_skips_an_entry session_receive.cc
                   "outbox_.Rewind(status.received())" "outbox_.Rewind(status.received() + 1)")
tensorferry_mutant(resume_takes_entries_after_a_loss session_receive.cc
                   "if (entry.seq() != received_ + 1) return;"
                   "if (entry.seq() <= received_) return;\n  received_ = entry.seq() - 1;")
