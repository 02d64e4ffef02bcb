# Holds a host's namespaces and its cgroup ($1) until standard input closes, which it does however
# the test ends. Prints the process id of the host's init once the host ($2) is ready.
cgroup=$1
mkdir "$cgroup" || exit

init='
read -r pid _ </proc/self/stat
mount -n -t proc proc /proc
mount -n -t tmpfs run /run
umount -n -l /sys
mount -n -t sysfs sys /sys
mount -n -t cgroup2 cgroup /sys/fs/cgroup
mount -n -t bpf bpf /sys/fs/bpf
echo "$0" >/proc/sys/kernel/hostname
echo "$pid"
read -r _
'
(
    echo 0 >"$cgroup/cgroup.procs" &&
        exec unshare --mount --net --pid --uts --ipc --cgroup --propagation private \
            --fork --kill-child sh -ec "$init" "$2"
)

# The cgroup stays busy until its last process, and those of a node's pods, are gone.
exec 2>/dev/null
echo 1 >"$cgroup/cgroup.kill"
tries=600
while [ -d "$cgroup" ] && [ $((tries -= 1)) -gt 0 ]; do
    find "$cgroup" -depth -type d -delete || sleep 0.05
done
