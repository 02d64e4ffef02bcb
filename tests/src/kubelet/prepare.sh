# Gives a node what a kubelet expects, and keeps the kubelet from changing the machine. Every mount
# is in the node's own namespace.
mkdir -p /run/node/sysctls /run/node/lib /run/node/lib-work
mount -n -t tmpfs lib /var/lib
mount -n -t tmpfs log /var/log

# The runtime would create this host path of kubeadm's DaemonSet on the machine's disk.
if [ ! -d /lib/modules ]; then
    mount -n -t overlay -o lowerdir=/lib/,upperdir=/run/node/lib,workdir=/run/node/lib-work lib /lib/
    mkdir /lib/modules
fi

# These settings are the machine's, and the kubelet insists on writing some. It gets plain files.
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

# The image of sandboxes and of the tests' pods.
mkdir -p /run/node/busybox/root/bin
cd /run/node/busybox
cp "$(command -v busybox)" root/bin/busybox
for applet in $(busybox --list); do
    [ -e "root/bin/$applet" ] || ln -s busybox "root/bin/$applet"
done
tar -C root -cf layer.tar bin
cat >config.json <<END
{
  "architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')",
  "os": "linux",
  "config": { "Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 86400 & wait"] },
  "rootfs": { "type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d ' ' -f 1)"] }
}
END
echo '[{ "Config": "config.json", "Layers": ["layer.tar"], "RepoTags": ["lab/busybox:1"] }]' >manifest.json
tar -cf ../busybox.tar manifest.json config.json layer.tar
