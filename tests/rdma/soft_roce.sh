#!/usr/bin/env bash
# Usage, in a guest: soft_roce.sh PROGRAMS
# Makes two soft-RoCE devices, and runs the RDMA tests and the soak over verbs on them.
set -euo pipefail
programs=$1

modprobe --all crc32_generic dummy ib_uverbs rdma_rxe rdma_ucm
ip link set lo up
for rail in 0 1; do
  ip link add "rail$rail" up mtu 9000 type dummy
  ip address add "10.8.$rail.1/24" dev "rail$rail"
  rdma link add "rxe$rail" type rxe netdev "rail$rail"
done
ulimit -l unlimited
export TEST_RDMA_PROVIDER=verbs
export FI_UNIVERSE_SIZE=16 # Soft-RoCE has no completion queue as large as the default needs.
export TENSORFERRY_LOG_LEVEL=error GTEST_COLOR=no
paths=shm,file,inline,rdma

status=0
"$programs/tensorferry" doctor --paths $paths | grep -i rdma || status=1
"$programs/conformance_test" --gtest_filter='*/Rdma' || status=1
"$programs/rdma_test" --gtest_filter='Rdma.*' || status=1
"$programs/tensorferry" soak --duration 60s --fault-interval 10s --max-size 2MiB --out /dev/null \
  --paths $paths | tee /tmp/soak.log || status=1
grep -q 'by rdma' /tmp/soak.log || status=1
for rail in 0 1; do
  packets=$(<"/sys/class/infiniband/rxe$rail/ports/1/hw_counters/sent_pkts")
  echo "rxe$rail sent $packets packets"
  ((packets > 0)) || status=1
done
exit "$status"
