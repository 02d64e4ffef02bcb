//! The container image: one OCI archive for all processors.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    Agent, LICENCES, NAME, VERSION,
    archive::{Archive, DATA, PROGRAM},
};
use crate::host;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// The public authorities alone. The machine's own bundle may hold private ones too.
const AUTHORITIES: &str = "/usr/share/ca-certificates/mozilla";

pub fn file_name() -> String {
    format!("{NAME}-{VERSION}-image.tar")
}

/// By their paths in the archive.
#[derive(Default)]
struct Blobs(BTreeMap<String, Vec<u8>>);

impl Blobs {
    /// Returns its descriptor.
    fn add(&mut self, kind: &str, content: impl Into<Vec<u8>>) -> Value {
        let content = content.into();
        let digest = format!("sha256:{:x}", Sha256::digest(&content));
        let descriptor = json!({ "mediaType": kind, "digest": digest, "size": content.len() });
        self.0.insert(path_of(&descriptor), content);
        descriptor
    }
}

fn path_of(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

pub fn build(agents: &[Agent]) -> Result<Vec<u8>> {
    let (mut blobs, mut manifests, mut for_docker) = (Blobs::default(), Vec::new(), None);
    for agent in agents {
        let layer = blobs.add(LAYER, layer(agent)?);
        let platform = json!({ "architecture": agent.arch.to_string(), "os": "linux" });
        let mut config = platform.clone();
        config["rootfs"] = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
        config["config"] = json!({
            "Entrypoint": ["/usr/local/bin/proxy-agent"],
            "Env": ["PATH=/usr/local/bin"],
            "Labels": { "org.opencontainers.image.title": NAME, "org.opencontainers.image.version": VERSION },
        });
        let config = blobs.add(CONFIG, config.to_string());
        // Docker's older image store takes one processor's.
        for_docker.get_or_insert(json!([{
            "Config": path_of(&config),
            "Layers": [path_of(&layer)],
            "RepoTags": [format!("{NAME}:{VERSION}")],
        }]));
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
        let mut manifest = blobs.add(MANIFEST, manifest.to_string());
        manifest["platform"] = platform;
        manifests.push(manifest);
    }
    let index = |manifests: Value| json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests });
    let mut named = blobs.add(INDEX, index(manifests.into()).to_string());
    named["annotations"] = json!({
        "io.containerd.image.name": format!("docker.io/library/{NAME}:{VERSION}"),
        "org.opencontainers.image.ref.name": VERSION,
    });

    let mut image = Archive::new();
    for (path, content) in [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", index(json!([named]))),
        ("manifest.json", json!(for_docker)),
    ] {
        image.add(path, DATA, content.to_string().as_bytes())?;
    }
    blobs.0.iter().try_for_each(|(path, content)| image.add(path, DATA, content))?;
    image.finish()
}

fn layer(agent: &Agent) -> Result<Vec<u8>> {
    let mut layer = Archive::new();
    layer.copy("usr/local/bin/proxy-agent", PROGRAM, &agent.path)?;
    // The command of kubeadm's own DaemonSet.
    layer.link("usr/local/bin/kube-proxy", "proxy-agent")?;
    // A release has none.
    for library in host::libraries(&agent.path)? {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Arch;

    #[test]
    fn the_image_is_reproducible_and_holds_all_that_each_program_needs() {
        let agents = [(Arch::Amd64, "/bin/sh"), (Arch::Arm64, "/bin/ls")];
        let agents = agents.map(|(arch, path)| Agent { arch, path: path.into() });
        let image = build(&agents).unwrap();
        assert!(image == build(&agents).unwrap(), "two builds differ");

        let folder = tempfile::tempdir().unwrap();
        tar::Archive::new(&image[..]).unpack(&folder).unwrap();
        let read = |path: &str| fs::read(folder.path().join(path)).unwrap();
        let open = |path: &str| serde_json::from_slice::<Value>(&read(path)).unwrap();
        let index = open(&path_of(&open("index.json")["manifests"][0]));
        for (place, agent) in agents.iter().enumerate() {
            assert_eq!(
                index["manifests"][place]["platform"]["architecture"],
                agent.arch.to_string()
            );
            let manifest = open(&path_of(&index["manifests"][place]));
            let (config, layer) =
                (open(&path_of(&manifest["config"])), read(&path_of(&manifest["layers"][0])));
            assert_eq!(
                config["rootfs"]["diff_ids"][0],
                format!("sha256:{:x}", Sha256::digest(&layer))
            );

            let root = tempfile::tempdir().unwrap();
            tar::Archive::new(&layer[..]).unpack(&root).unwrap();
            let inside = |path: &Path| fs::read(root.path().join(path.strip_prefix("/").unwrap()));
            for path in
                [config["config"]["Entrypoint"][0].as_str().unwrap(), "/usr/local/bin/kube-proxy"]
            {
                assert!(inside(path.as_ref()).unwrap() == fs::read(&agent.path).unwrap(), "{path}");
            }
            for library in host::libraries(&agent.path).unwrap() {
                assert!(inside(&library).is_ok(), "{} is missing", library.display());
            }
        }
        assert_eq!(
            open(open("manifest.json")[0]["Config"].as_str().unwrap())["architecture"],
            "amd64"
        );
    }
}
