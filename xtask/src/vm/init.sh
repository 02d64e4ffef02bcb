#!/bin/busybox sh
# The guest's first process. It makes the host's files its root, under a layer in memory that
# takes all writes, and runs the jobs there. If it exits, the kernel panics and QEMU ends.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /proc /host /layer /new
mount -t devtmpfs dev /dev
mount -t proc proc /proc
stty -onlcr

for module in /modules/*; do
    [ ! -e "$module" ] || insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
. /layout.sh
mount -t overlay -o "lowerdir=/host$root,upperdir=/layer/upper,workdir=/layer/work" root /new
for folder; do
    mkdir -p "/new$folder"
    mount --bind "/host$folder" "/new$folder"
done

mount --move /dev /new/dev
mount --move /proc /new/proc
cd /new
mkdir -p dev/pts dev/shm
ln -s /proc/self/fd dev/fd
mount -t devpts pts dev/pts
mount -t tmpfs shm dev/shm
mount -t tmpfs run run
mount -t sysfs sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mount -t bpf bpf sys/fs/bpf
ip link set lo up

cp /jobs.sh /bin/busybox run/
exec switch_root /new /bin/sh /run/jobs.sh
