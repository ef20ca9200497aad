#!/usr/bin/env bash
# Usage, as root: run.sh [PYTEST ARGUMENT...]
# Runs the chart on a real kubelet. `./dev test cluster` calls it, once build/tools/guest has a kernel.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
kubernetes=$PWD/build/tools/kubernetes
runtime=$PWD/build/tools/containerd
export PATH=$kubernetes/bin:$PATH:/usr/sbin

packages=(cpio curl e2fsprogs iproute2 kmod libseccomp2 nftables openssl python3-{grpcio,protobuf,pytest,yaml})
if ! dpkg --status "${packages[@]}" &>/dev/null; then
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    "${packages[@]}"
fi

# These are only unpacked, since installing them would start a server on this machine.
if [[ ! -x $runtime/usr/sbin/runc ]]; then
  mkdir -p "$runtime"
  (
    cd "$runtime"
    apt-get -qq -o APT::Sandbox::User=root download containerd containernetworking-plugins runc
    for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
  )
fi

# Debian's Prometheus is built without Kubernetes' discovery.
if [[ ! -x $kubernetes/bin/prometheus ]]; then
  command -v micromamba >/dev/null || { echo "this needs micromamba, to install Kubernetes" >&2 && exit 2; }
  micromamba create --quiet --yes --prefix "$kubernetes" --channel conda-forge \
    coredns etcd kubernetes-{client,node,server}=1.34 kubernetes-helm prometheus
fi

./dev build
# The cluster gets a network with no way out, and every process of it ends with pytest.
exec unshare --net --pid --mount-proc --kill-child /usr/bin/python3 -m pytest -v -s tests/cluster "$@"
