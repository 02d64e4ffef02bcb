//! The container image, in the format of `docker save`: the agent and what it needs to run.

use std::{env, fs, path::Path};

use anyhow::Result;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    LICENCES, NAME, VERSION,
    archive::{Archive, DATA, PROGRAM},
};
use crate::host;

/// The public authorities alone. The machine's own bundle may hold private ones too.
const AUTHORITIES: &str = "/usr/share/ca-certificates/mozilla";

pub fn file_name() -> String {
    format!("{NAME}-{VERSION}-image.tar")
}

pub fn build(agent: &Path) -> Result<Vec<u8>> {
    let layer = layer(agent)?;
    let layer_digest = digest(&layer);
    let config = serde_json::to_vec(&json!({
        "architecture": match env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        },
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/local/bin/proxy-agent"],
            "Env": ["PATH=/usr/local/bin"],
            "Labels": {
                "org.opencontainers.image.title": NAME,
                "org.opencontainers.image.version": VERSION,
            },
        },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{layer_digest}")] },
    }))?;
    let config_name = format!("{}.json", digest(&config));
    let layer_name = format!("{layer_digest}.tar");
    let manifest = json!([{
        "Config": config_name,
        "Layers": [layer_name],
        "RepoTags": [format!("{NAME}:{VERSION}")],
    }]);

    let mut image = Archive::new();
    image.add("manifest.json", DATA, &serde_json::to_vec(&manifest)?)?;
    image.add(config_name, DATA, &config)?;
    image.add(layer_name, DATA, &layer)?;
    image.finish()
}

fn layer(agent: &Path) -> Result<Vec<u8>> {
    let mut layer = Archive::new();
    layer.copy("usr/local/bin/proxy-agent", PROGRAM, agent)?;
    // The command of kubeadm's own DaemonSet.
    layer.link("usr/local/bin/kube-proxy", "proxy-agent")?;
    for library in host::libraries(agent)? {
        layer.copy(library.strip_prefix("/")?, PROGRAM, &library)?;
    }
    layer.add("etc/nsswitch.conf", DATA, b"hosts: files dns\n")?;
    if Path::new(AUTHORITIES).is_dir() {
        layer.add("etc/ssl/certs/ca-certificates.crt", DATA, &authorities()?)?;
    } else {
        eprintln!("warning: no {AUTHORITIES}; the image trusts only the kubeconfig's authority");
    }
    for licence in LICENCES {
        let source = host::workspace().join(licence);
        layer.copy(format!("usr/share/doc/{NAME}/{licence}"), DATA, &source)?;
    }
    layer.finish()
}

fn authorities() -> Result<Vec<u8>> {
    let files = fs::read_dir(AUTHORITIES)?.map(|file| fs::read(file?.path()));
    let mut certificates = files.collect::<Result<Vec<_>, _>>()?;
    certificates.sort();
    Ok(certificates.concat())
}

fn digest(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_image_is_reproducible_and_holds_all_that_its_program_needs() {
        let program = Path::new("/bin/sh");
        let image = build(program).unwrap();
        assert!(image == build(program).unwrap(), "two builds differ");

        let folder = tempfile::tempdir().unwrap();
        tar::Archive::new(&image[..]).unpack(&folder).unwrap();
        let read = |name: &Value| fs::read(folder.path().join(name.as_str().unwrap())).unwrap();
        let manifest: Value = serde_json::from_slice(&read(&json!("manifest.json"))).unwrap();
        let config: Value = serde_json::from_slice(&read(&manifest[0]["Config"])).unwrap();
        let layer = read(&manifest[0]["Layers"][0]);
        assert_eq!(config["rootfs"]["diff_ids"][0], format!("sha256:{}", digest(&layer)));

        tar::Archive::new(&layer[..]).unpack(&folder).unwrap();
        let inside = |path: &Path| fs::read(folder.path().join(path.strip_prefix("/").unwrap()));
        let entry_point = config["config"]["Entrypoint"][0].as_str().unwrap();
        for path in [entry_point, "/usr/local/bin/kube-proxy"] {
            assert!(inside(path.as_ref()).unwrap() == fs::read(program).unwrap(), "{path}");
        }
        for library in host::libraries(program).unwrap() {
            assert!(inside(&library).is_ok(), "{} is missing", library.display());
        }
    }
}
