#!/usr/bin/env bash
# Usage: boot.sh FOLDER COMMAND [ARGUMENT...]
# Runs a command as root in an emulated machine, for what needs a kernel of its own. The guest sees
# this machine's files read-only. FOLDER has Debian's kernel and busybox, unpacked.
#
#   GUEST_CORES   2 by default
#   GUEST_DISK    A size, such as 8G: /var is then an empty disk
#   GUEST_TAP     A tap device, which becomes its eth0. Without one it has no network
#   GUEST_KERNEL  More options for its kernel
#   GUEST_SHARE   A folder that it can write, as /run/share
set -euo pipefail
folder=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

release=$(ls "$folder/lib/modules")
mkdir -p "$work"/initramfs/modules "$work/job"
cp "$folder/bin/busybox" "$work/initramfs"
cp "$(dirname "${BASH_SOURCE[0]}")/init.sh" "$work/initramfs/init"
printf '%s\n' "$folder" "$PWD" >"$work/initramfs/needed"

drivers=(virtio_pci 9pnet_virtio 9p)
devices=(-virtfs "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
devices+=(-virtfs "local,path=$work/job,mount_tag=job,security_model=none")
if [[ ${GUEST_DISK:-} ]]; then
  mkfs.ext4 -q "$work/disk" "$GUEST_DISK" >/dev/null
  drivers+=(virtio_blk crc32c_generic ext4)
  devices+=(-drive "if=virtio,format=raw,cache=unsafe,file=$work/disk")
fi
if [[ ${GUEST_TAP:-} ]]; then
  drivers+=(virtio_net)
  devices+=(-netdev "tap,id=lan,ifname=$GUEST_TAP,script=no,downscript=no" -device "virtio-net-pci,netdev=lan,romfile=")
fi
if [[ ${GUEST_SHARE:-} ]]; then
  devices+=(-virtfs "local,path=$GUEST_SHARE,mount_tag=share,security_model=none")
fi

count=100
while read -r _ module _; do
  cp "$module" "$work/initramfs/modules/$((count++)).ko"
done < <(modprobe --dirname "$folder" --set-version "$release" --show-depends --all "${drivers[@]}" | grep ^insmod)
(cd "$work/initramfs" && find . | cpio --quiet --create --format newc) >"$work/initramfs.cpio"

{
  printf 'export PATH=/usr/sbin:/usr/bin MODPROBE_OPTIONS=%q\n' "--dirname $folder"
  printf 'cd %q &&' "$PWD"
  printf ' %q' "$@"
} >"$work/job/command"
# The kernel runs this when it wants a module.
printf '#!/bin/bash\nexec /usr/sbin/modprobe --dirname %q "$@"\n' "$folder" >"$work/job/modprobe"
chmod +x "$work/job/modprobe"

# These features are slow to emulate, and code that moves in memory has to be translated again.
cpu=max,la57=off,erms=off,fsrm=off,smap=off,smep=off,pku=off
kernel="console=ttyS0 loglevel=3 panic=-1 mitigations=off norandmaps init_on_alloc=0 apparmor=0"
# Emulated cores' clocks drift apart, and the kernel would then change to a far slower one.
kernel+=" tsc=reliable ${GUEST_KERNEL:-}"
qemu-system-x86_64 -accel tcg -cpu "$cpu" -smp "${GUEST_CORES:-2}" -m 4G -nodefaults -nic none \
  -display none -serial stdio -no-reboot -kernel "$folder/boot/vmlinuz-$release" -initrd "$work/initramfs.cpio" \
  -append "$kernel" "${devices[@]}" </dev/null | sed -u 's/\r$//'
[[ -f $work/job/passed ]]
