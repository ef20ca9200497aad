#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It enters the host's files, and runs the command that boot.sh left.
for module in /modules/*; do /busybox insmod "$module" 2>/dev/null; done
attach() { /busybox mkdir -p "/host$2" && /busybox mount -t "$1" -o "${4:-rw}" "${3:-none}" "/host$2"; }

attach 9p / host trans=virtio,version=9p2000.L,msize=262144,cache=loose,ro
/busybox mkdir /whole && /busybox mount -o bind /host /whole
attach proc /proc
attach sysfs /sys
attach devtmpfs /dev
if [ -b /host/dev/vda ]; then attach ext4 /var /host/dev/vda && /busybox ln -s /run /host/var/run; fi
for place in /dev/shm /run /tmp /var/tmp; do attach tmpfs $place; done
attach 9p /run/job job trans=virtio,version=9p2000.L
attach 9p /run/share share trans=virtio,version=9p2000.L 2>/dev/null
# The checkout may be under one of those mounts.
while read -r folder; do [ -d "/host$folder" ] || attach none "$folder" "/whole$folder" bind; done </needed
/busybox ln -s /proc/self/fd /host/dev/fd
echo /run/job/modprobe >/host/proc/sys/kernel/modprobe

# A container cannot start under a mere chroot.
/busybox cp /busybox /host/run
exec /busybox switch_root /host /run/busybox sh -c \
  '/bin/bash /run/job/command && : >/run/job/passed; /run/busybox poweroff -f'
