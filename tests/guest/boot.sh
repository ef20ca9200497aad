#!/usr/bin/env bash
# Usage: boot.sh FOLDER COMMAND [ARGUMENT...]
# Runs a command as root in an emulated machine, for what needs a kernel of its own. The guest has no
# network, and sees this machine's files read-only. FOLDER has Debian's kernel and busybox, unpacked.
set -euo pipefail
folder=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

release=$(ls "$folder/lib/modules")
mkdir -p "$work"/initramfs/{modules,host} "$work/job"
cp "$folder/bin/busybox" "$(dirname "${BASH_SOURCE[0]}")/init.sh" "$work/initramfs"
count=100
while read -r _ module _; do
  cp "$module" "$work/initramfs/modules/$((count++)).ko"
done < <(modprobe --dirname "$folder" --set-version "$release" --show-depends --all virtio_pci 9pnet_virtio 9p |
  grep ^insmod)
(cd "$work/initramfs" && find . | cpio --quiet --create --format newc) >"$work/initramfs.cpio"

{
  printf 'export PATH=/usr/sbin:/usr/bin MODPROBE_OPTIONS=%q\n' "--dirname $folder"
  printf 'cd %q &&' "$PWD"
  printf ' %q' "$@"
} >"$work/job/command"

# Emulated cores' clocks drift apart, and the kernel would then change to a far slower one.
qemu-system-x86_64 -accel tcg -cpu max,la57=off -smp 2 -m 4G -nodefaults -nic none -display none \
  -serial stdio -no-reboot -kernel "$folder/boot/vmlinuz-$release" -initrd "$work/initramfs.cpio" \
  -append 'rdinit=/init.sh console=ttyS0 loglevel=3 panic=-1 mitigations=off tsc=reliable' \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -virtfs "local,path=$work/job,mount_tag=job,security_model=none" </dev/null | sed -u 's/\r$//'
[[ -f $work/job/passed ]]
