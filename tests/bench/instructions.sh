#!/usr/bin/env bash
# Usage: instructions.sh SMALL_MESSAGES_PROGRAM
#
# Counts the instructions of one 128 B message, in both callers and both progress threads, without
# the calls to libzmq. Two runs of different lengths cancel the start and the end.
set -euo pipefail

readonly program=$1 messages=4096
out=$(mktemp)
trap 'rm -f "$out"' EXIT

# Each of these functions turns counting on, or off if it was on.
count() {
  local name toggles=()
  for name in CountedTalk 'tensorferry::internal::EventLoop::Run()' zmq_getsockopt \
    zmq_msg_{close,data,init,init_size,more,recv,send,size}; do
    toggles+=("--toggle-collect=$name")
  done
  TENSORFERRY_LOG_LEVEL=error valgrind --quiet --tool=callgrind --callgrind-out-file="$out" \
    --collect-atstart=no "${toggles[@]}" "$program" "$@"
  awk '/^totals:/ { print $2 }' "$out"
}

for lane in zeromq ring; do
  export TENSORFERRY_LANE=$lane
  for at_once in 1 256; do
    short=$(count $((messages / at_once)) "$at_once")
    long=$(count $((3 * messages / at_once)) "$at_once")
    echo "lane $lane, $at_once at a time: $(((long - short) / (4 * messages))) instructions a message"
  done
done
