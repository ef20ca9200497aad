#!/usr/bin/env bash
# Usage: soak_across_namespaces.sh RATE PROGRAM [ARGUMENT...]
#
# Runs the soak with its remote player behind a link of RATE, such as 1gbit, between two fresh
# network namespaces. The soak's addresses are in 127/8, so these are routed over the link.
set -euo pipefail
export PATH=$PATH:/usr/sbin
if [[ -z ${IN_OWN_NETWORK:-} ]]; then
  unshare --net ip link add type veth || exit 77 # What ctest takes for a skip.
  IN_OWN_NETWORK=1 exec unshare --net "$0" "$@"
fi
rate=$1 program=$2
shift 2

# An open descriptor keeps the second namespace for as long as the soak runs.
coproc holder { exec unshare --net sh -c 'echo; read -r _'; }
read -r <&"${holder[0]}"
holder_pid=$!
exec 9<"/proc/$holder_pid/ns/net"
ip link add link0 type veth peer name link0 netns "$holder_pid"
echo >&"${holder[1]}"
wait

configure() {
  local own=$1 other=$2
  shift 2
  "$@" sh -ec "
    echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
    ip link set lo up
    ip address del 127.0.0.1/8 dev lo
    ip address add 127.$own.0.1/32 dev link0
    ip link set link0 up
    ip route add local 127.$own.0.0/16 dev lo
    ip route add 127.$other.0.0/16 dev link0 src 127.$own.0.1
    tc qdisc add dev link0 root tbf rate $rate burst 256kb latency 50ms"
}
configure 1 2 env
configure 2 1 nsenter --net=/proc/self/fd/9
exec "$program" soak --netns "/proc/$$/fd/9" "$@"
