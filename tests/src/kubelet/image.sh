# Packs busybox and some of the machine's programs and folders as the image $2, in the archive $1.
archive=$1 name=$2
shift 2
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
mkdir -p root/bin
cp "$(command -v busybox)" root/bin/busybox
for applet in $(busybox --list); do
    [ -e "root/bin/$applet" ] || ln -s busybox "root/bin/$applet"
done
for path; do
    if [ -d "$path" ]; then
        cp -RL --parents "$path" root
    else
        cp -L "$path" root/bin/
    fi
    # Go's programs may be static.
    find "$path" \( -type f -o -type l \) -exec ldd {} + 2>/dev/null | grep -o '/[^ ]* (' | tr -d '(' | sort -u |
        xargs -r cp -L --parents -t root
done
if [ -e root/bin/kube-proxy ]; then
    mkdir -p root/usr/local/bin root/etc root/run
    ln -s /bin/kube-proxy root/usr/local/bin/
    printf 'tcp 6 TCP\nudp 17 UDP\n' >root/etc/protocols
    for tool in iptables ip6tables; do
        for suffix in '' -save -restore; do
            ln -s xtables-legacy-multi "root/bin/$tool$suffix"
        done
    done
fi
tar -C root -cf layer.tar .
cat >config.json <<END
{
  "architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')",
  "os": "linux",
  "config": { "Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 86400 & wait"] },
  "rootfs": { "type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d ' ' -f 1)"] }
}
END
echo "[{ \"Config\": \"config.json\", \"Layers\": [\"layer.tar\"], \"RepoTags\": [\"$name\"] }]" >manifest.json
tar -cf "$archive" manifest.json config.json layer.tar
