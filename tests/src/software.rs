//! Debian's packages of a node's neighbours. They are unpacked, so that nothing starts on the machine.

use crate::{Host, binaries::cache};

#[derive(Clone, Copy, Debug)]
pub enum Software {
    Firewalld,
    Keepalived,
    OpenVswitch,
    Ufw,
}

impl Software {
    /// Lays the package over the host's own view of `/usr` and `/etc`. What it writes ends with it.
    /// A guest's modules are a mount below `/usr`, and are put back on top.
    pub fn install_on(self, host: &Host) {
        let root = cache().join("neighbours").join(match self {
            Self::Firewalld => "firewalld",
            Self::Keepalived => "keepalived",
            Self::OpenVswitch => "openvswitch-switch",
            Self::Ufw => "ufw",
        });
        assert!(root.exists(), "{self:?} is not unpacked; run `cargo xtask setup`");
        host.sh(&format!(
            "modules=/usr/lib/modules/$(uname -r)
            if mountpoint -q $modules; then mkdir /run/modules; mount --bind $modules /run/modules; fi
            for folder in usr etc; do
                layer=/run/{self:?}/$folder
                mkdir -p $layer/upper $layer/work
                cp -a '{}'/$folder/. $layer/upper
                mount -t overlay -o lowerdir=/$folder,upperdir=$layer/upper,workdir=$layer/work {self:?} /$folder
            done
            if [ -d /run/modules ]; then mount --move /run/modules $modules; rmdir /run/modules; fi",
            root.display()
        ));
    }
}
