#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It enters the host's files, and runs the command that boot.sh left.
for module in /modules/*; do /busybox insmod "$module" 2>/dev/null; done
attach() { /busybox mkdir -p "/host$2" && /busybox mount -t "$1" -o "${4:-rw}" "${3:-none}" "/host$2"; }

attach 9p / host trans=virtio,version=9p2000.L,msize=262144,cache=loose,ro
attach proc /proc
attach sysfs /sys
attach devtmpfs /dev
for place in /dev/shm /run /tmp /var/tmp; do attach tmpfs $place; done
attach 9p /run/job job trans=virtio,version=9p2000.L
/busybox ln -s /proc/self/fd /host/dev/fd

/busybox chroot /host /bin/bash /run/job/command && /busybox touch /host/run/job/passed
/busybox poweroff -f
