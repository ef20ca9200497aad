# tensorferry_mutant(<name> <suite> <filter> <file> <code> <wrong code>)
#
# Builds <suite>_test as mutant_<name>, with a copy of the layer of lib/<file> in which that file is
# broken. The linker takes the copy, and so never looks in the layer's archive. The tests that match
# <filter> must then fail. For the suite `soak`, it is the program that is built, and its soak that
# must fail. mutants.txt lists all this for `./dev mutants`.
function(tensorferry_mutant name suite filter file code wrong_code)
  set(original ${PROJECT_SOURCE_DIR}/lib/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} sound)
  string(REPLACE "${code}" "${wrong_code}" broken "${sound}")
  if(broken STREQUAL sound)
    message(FATAL_ERROR "The mutant ${name} is stale: ${file} no longer has: ${code}")
  endif()
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "@broken@" @ONLY)
  string(REGEX MATCH "^[a-z]+" layer ${file})
  get_target_property(sources tensorferry_${layer} SOURCES)
  list(REMOVE_ITEM sources ${original})
  add_executable(mutant_${name} EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc ${sources})

  if(suite STREQUAL "soak")
    set(program tensorferry_cli)
    target_link_libraries(mutant_${name} PRIVATE tensorferry_commands)
  else()
    set(program ${suite}_test)
    target_sources(mutant_${name} PRIVATE $<TARGET_OBJECTS:${program}>)
    get_target_property(links ${program} LINK_LIBRARIES)
    target_link_libraries(mutant_${name} PRIVATE ${links})
  endif()
  add_dependencies(mutants mutant_${name} ${program})
  file(APPEND ${PROJECT_BINARY_DIR}/mutants.txt "${name} ${suite} ${filter}\n")
endfunction()

add_custom_target(mutants)
file(WRITE ${PROJECT_BINARY_DIR}/mutants.txt "")

# The release rule and the resume rule.
tensorferry_mutant(release_frees_earlier_loans simulation *Promises channel/shm/loans.cc
                   "outstanding_.lower_bound(range.first)" "outstanding_.begin()")
tensorferry_mutant(release_never_recalls simulation *Promises protocol/session/session.cc
                   "context_.channels.OnRevoke(id());" "")
tensorferry_mutant(resume_skips_an_entry simulation *Promises protocol/session/outbox.cc
                   "std::clamp(status.received," "std::clamp(status.received + 1,")
tensorferry_mutant(resume_takes_entries_after_a_loss simulation *Promises
                   protocol/session/session.cc
                   "if (entry.seq() != inbound_.received() + 1) return;"
                   "if (entry.seq() <= inbound_.received()) return;")

# Batches.
tensorferry_mutant(batch_follows_a_loss simulation *Promises protocol/session/inbound_stream.cc
                   "if (batch.first_seq > received_ + 1) return;
  for (std::size_t i = received_ + 1 - batch.first_seq;"
                   "for (std::size_t i = received_ + 1 - std::min(batch.first_seq, received_ + 1);")
tensorferry_mutant(withdrawal_keeps_templates simulation *Promises protocol/session/outbox.cc
                   "templates_.Clear();" "")

# Gaps.
tensorferry_mutant(failed_send_leaves_no_gap simulation *Promises protocol/request_table.cc
                   "session.outbox().Send(failed);" "")
tensorferry_mutant(unknown_loss_skips_filters simulation *Promises protocol/inbox/receive_queue.cc
                   "unknown_losses_.Add(added);" "")
tensorferry_mutant(close_hides_unread_messages simulation *Promises protocol/inbox/inbox.cc
                   "if (!entry.message.gap) visit(entry.message);"
                   "static_cast<void>(entry), static_cast<void>(visit);")
tensorferry_mutant(non_blocking_send_leaves_no_gap soak 20s endpoint/send/send_call.cc
                   "if (!gone_for_good &&" "if (queue_ == nullptr && !gone_for_good &&")
tensorferry_mutant(fan_out_leaves_no_gap soak 20s endpoint/send/send_call.cc
                   "if (!gone_for_good &&" "if (!receiver.failure && !gone_for_good &&")

# Overtaking.
tensorferry_mutant(message_passes_its_own_request simulation *Promises
                   protocol/session/arrival_queue.cc "(*waiting.request)->second.front() == seq &&" "")
tensorferry_mutant(overtaken_message_counts_as_delivered simulation *Promises
                   protocol/session/outbox.cc "item->is_overtaken = true;" "item->is_overtaken = false;")

# The three rules of docs/channels.md.
tensorferry_mutant(uncommitted_offer_leaves_a_gap simulation *Promises
                   protocol/session/inbound_stream.cc
                   "// An offer that was never committed was never a message, so it leaves no gap."
                   "InboundMessage gap{.sender = peer_};
                    gap.BecomeGap(PeerLost(\"an offer was not committed\"));
                    listener_.Deliver(std::move(gap));")
tensorferry_mutant(commit_skips_the_bytes simulation *Promises protocol/session/inbound_stream.cc
                   "message == nullptr || state != Transfer::State::kComplete" "message == nullptr")
tensorferry_mutant(read_skips_the_confirmation simulation *Promises
                   protocol/session/inbound_stream.cc
                   "if (transfer.result.needs_confirmation)" "if (false)")
tensorferry_mutant(rdma_skips_the_confirmation rdma *ItsOwnerHasReused* channel/rdma/rdma_channel.cc
                   ".needs_confirmation = true" ".needs_confirmation = false")
tensorferry_mutant(abort_frees_its_target_at_once simulation *Promises channel/fetcher.cc
                   "if (!fetch.in_channel) return"
                   "fetch.choice.channel->Abort(id);\n  return")
tensorferry_mutant(get_returns_while_its_targets_are_written faults *NotWrittenAfterItsGet*
                   endpoint/tickets/ticket_call.cc "returned_.wait();" "")

# A request's flow.
tensorferry_mutant(started_stage_moves flow *Promises pipeline/flow/flow.cc
                   "return stages_.at(stage).phase == Phase::kQueued"
                   "return stages_.at(stage).phase == Phase::kStarted || stages_[stage].phase == Phase::kQueued")
tensorferry_mutant(stage_moves_without_its_source flow *Promises pipeline/flow/flow.cc
                   "edges_[i].source_lost = true" "edges_[i].source_lost = false")
tensorferry_mutant(start_answers_a_later_claim flow *Promises pipeline/flow/flow.cc
                   "actions_.Start(stage, claim);" "actions_.Start(stage, claim); actions_.Start(stage, claim + 1);")
tensorferry_mutant(one_empty_edge_skips_a_stage flow *Promises pipeline/flow/flow.cc
                   "to == stage && !edges_[i].skipped) return;" "to == stage && false) return;")
tensorferry_mutant(earlier_attempt_counts flow *Promises pipeline/flow/flow.cc
                   "stages_[stage].attempt == attempt" "stages_[stage].attempt >= attempt")
tensorferry_mutant(one_edge_makes_a_request_whole flow *Promises pipeline/flow/flow.cc
                   "std::ranges::all_of(edges_, &Edge::arrived)"
                   "std::ranges::any_of(edges_, &Edge::arrived)")

if(TARGET gpu_test)
  set(event_wait "driver.call_cuEventSynchronize(event.get())")
  tensorferry_mutant(describe_skips_the_event gpu *TheDescriptorLeavesOnly* device/cuda/side_stream.cc
                     ${event_wait} CUDA_SUCCESS)
  tensorferry_mutant(release_skips_the_event gpu *TheSlotIsReleasedOnly* device/cuda/side_stream.cc
                     ${event_wait} CUDA_SUCCESS)
  tensorferry_mutant(copy_skips_the_callers_stream gpu *TheDescriptorLeavesOnly*
                     device/cuda/cuda_transfer.cc "return RecordEvent(context, stream)"
                     "return RecordEvent(context, nullptr)")
  tensorferry_mutant(caller_skips_the_copy gpu *WorkQueuedAfter* device/cuda/cuda_transfer.cc
                     "order_ != StreamOrder::kFollows" true)
  tensorferry_mutant(get_skips_its_copies gpu *IsNeverWrittenLater* endpoint/tensors/landing.cc
                     "copy->WaitUntil(base::kNever)" "copy->done()")
endif()
