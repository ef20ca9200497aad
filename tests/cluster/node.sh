#!/usr/bin/env bash
# Usage, in a guest: node.sh TOOLS ADDRESS
# Makes the guest a Kubernetes node. /run/share has its configuration and images, and gets its logs.
set -euo pipefail
tools=$1 address=$2
PATH=$tools/kubernetes/bin:$tools/containerd/usr/bin:$tools/containerd/usr/sbin:$PATH
export GOGC=400 # Memory is plentiful here, and time is not.
cd /run/share

mount -t cgroup2 cgroup2 /sys/fs/cgroup
# Starting a pod takes all of the one core, and would otherwise stop those that serve.
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/system
echo 25 >/sys/fs/cgroup/system/cpu.weight
echo $$ >/sys/fs/cgroup/system/cgroup.procs
mount --make-rshared /
mkdir -p /var/log /var/lib
modprobe --all nf_conntrack nf_tables overlay veth
ip link set lo up
ip address add "$address" dev eth0
ip link set eth0 up
echo 1 >/proc/sys/net/ipv4/ip_forward

containerd --config containerd.toml &>containerd.log &
until ctr version &>/dev/null; do sleep 1; done
ctr --namespace k8s.io images import image.tar

kube-proxy --kubeconfig kubeconfig --hostname-override node --proxy-mode nftables &>kube-proxy.log &
kubelet --kubeconfig kubeconfig --hostname-override node --node-ip "${address%/*}" \
  --config kubelet.json --housekeeping-interval 90s &>kubelet.log &
wait -n
