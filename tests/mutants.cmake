# tensorferry_mutant(<name> <suite> <filter> <file> <code> <wrong code>)
#
# Builds <suite>_test as mutant_<name>, with a broken copy of lib/<file>. The linker takes the copy,
# and so never looks for the original in the layer's archive. The tests that match <filter> must
# then fail. mutants.txt lists all this for `./dev mutants`.
function(tensorferry_mutant name suite filter file code wrong_code)
  set(original ${PROJECT_SOURCE_DIR}/lib/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} sound)
  string(REPLACE "${code}" "${wrong_code}" broken "${sound}")
  if(broken STREQUAL sound)
    message(FATAL_ERROR "The mutant ${name} is stale: ${file} no longer has: ${code}")
  endif()
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "@broken@" @ONLY)
  add_executable(mutant_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc
                 $<TARGET_OBJECTS:${suite}_test>)
  get_target_property(links ${suite}_test LINK_LIBRARIES)
  target_link_libraries(mutant_${name} PRIVATE ${links})
  add_dependencies(mutants mutant_${name} ${suite}_test)
  file(APPEND ${PROJECT_BINARY_DIR}/mutants.txt "${name} ${suite}_test ${filter}\n")
endfunction()

add_custom_target(mutants)
file(WRITE ${PROJECT_BINARY_DIR}/mutants.txt "")

tensorferry_mutant(release_frees_earlier_loans simulation *Promises protocol/loans.cc
                   "outstanding_.lower_bound(range.first)" "outstanding_.begin()")
tensorferry_mutant(release_never_recalls simulation *Promises protocol/session.cc
                   "host_.Recall(id());" "")
tensorferry_mutant(resume_skips_an_entry simulation *Promises protocol/session_receive.cc
                   "outbox_.Rewind(status.received())" "outbox_.Rewind(status.received() + 1)")
tensorferry_mutant(resume_takes_entries_after_a_loss simulation *Promises
                   protocol/session_receive.cc
                   "if (entry.seq() != received_ + 1) return;"
                   "if (entry.seq() <= received_) return;\n  received_ = entry.seq() - 1;")

if(TARGET gpu_test)
  set(event_wait "driver.call_cuEventSynchronize(event.get())")
  tensorferry_mutant(describe_skips_the_event gpu *TheDescriptorLeavesOnly* device/cuda/lane.cc
                     ${event_wait} CUDA_SUCCESS)
  tensorferry_mutant(release_skips_the_event gpu *TheSlotIsReleasedOnly* device/cuda/lane.cc
                     ${event_wait} CUDA_SUCCESS)
  tensorferry_mutant(copy_skips_the_callers_stream gpu *TheDescriptorLeavesOnly*
                     device/cuda/cuda_transfer.cc "RecordEvent(*group.context, group.caller)"
                     "RecordEvent(*group.context, nullptr)")
  tensorferry_mutant(caller_skips_the_copy gpu *WorkQueuedAfter* device/cuda/cuda_transfer.cc
                     "if (later_ != Later::kFollows) return;" "return;")
endif()
