# Gives a node what a kubelet expects, and keeps the kubelet from changing the machine. Every mount
# is in the node's own namespace.
mkdir -p /run/node/manifests /run/node/sysctls /run/node/lib /run/node/lib-work
mount -n -t tmpfs lib /var/lib
mount -n -t tmpfs log /var/log

# The runtime would create this host path of kubeadm's DaemonSet on the machine's disk.
if [ ! -d /lib/modules ]; then
    mount -n -t overlay -o lowerdir=/lib/,upperdir=/run/node/lib,workdir=/run/node/lib-work lib /lib/
    mkdir /lib/modules
fi

# The runtime would also create the CNI folder that `migrate` audits on the machine's disk.
mkdir /run/node/etc /run/node/etc-work
mount -n -t overlay -o lowerdir=/etc,upperdir=/run/node/etc,workdir=/run/node/etc-work etc /etc

# The kubelet insists on writing some of the machine's sysctls, so it gets plain files instead.
for folder in fs kernel vm; do
    mount -n --bind -o ro "/proc/sys/$folder" "/proc/sys/$folder"
done
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=/run/node/sysctls/${setting##*/}
    cat "/proc/sys/$setting" >"$copy"
    mount -n --bind "$copy" "/proc/sys/$setting"
done

mount -n --make-rshared /
