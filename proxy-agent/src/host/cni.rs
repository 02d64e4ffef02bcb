//! The node's CNI configuration, as far as it depends on kube-proxy.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::Value;

pub const FOLDER: &str = "/etc/cni/net.d";

/// Each `externalSetMarkChain` of portmap, with its file. Like a container runtime, this passes
/// over what it cannot read.
pub fn external_mark_chains() -> BTreeSet<(PathBuf, String)> {
    const EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];
    let files = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = files.filter(|file| {
        file.is_file() && file.extension().is_some_and(|it| EXTENSIONS.iter().any(|&own| it == own))
    });
    let mut chains = BTreeSet::new();
    for file in files {
        let config = serde_json::from_slice(&fs::read(&file).unwrap_or_default());
        let names = mark_chains(&config.unwrap_or_default());
        chains.extend(names.into_iter().map(|name| (file.clone(), name)));
    }
    chains
}

/// At any depth, since a plugin such as Multus holds the configurations of others.
fn mark_chains(config: &Value) -> Vec<String> {
    match config {
        Value::Object(_) if config["type"] == "portmap" => {
            Vec::from_iter(config["externalSetMarkChain"].as_str().map(String::from))
        }
        Value::Object(fields) => fields.values().flat_map(mark_chains).collect(),
        Value::Array(items) => items.iter().flat_map(mark_chains).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn portmaps_chain_is_found_at_any_depth() {
        let plugins = json!([
            { "type": "bridge", "externalSetMarkChain": "OTHER" },
            { "type": "portmap" },
            { "type": "portmap", "externalSetMarkChain": "MARK" },
        ]);
        let config = json!({ "type": "multus", "delegates": [{ "plugins": plugins }] });
        assert_eq!(mark_chains(&config), ["MARK"]);
    }
}
