//! The effective settings in kube-proxy's two layouts: its file, and its `/configz`.

use serde_json::{Value as Json, json};

use super::{
    file::HEADER,
    settings::{Settings, TABLE},
};

/// A `KubeProxyConfiguration` that both kube-proxy and the agent can read.
pub fn file(settings: &Settings) -> Json {
    let header = HEADER.map(|(field, value)| (field.to_owned(), json!(value)));
    let is_written = |(field, value): &(&str, Json)| match *field {
        "featureGates" | "windowsRunAsService" => *value != json!({}) && *value != false,
        _ => true,
    };
    let fields = fields(settings).filter(is_written).map(|(field, value)| (field.into(), value));
    nest(header.into_iter().chain(fields))
}

/// Since 1.36 kube-proxy shows the file's layout. Before, it showed its Go structures, whose names
/// all begin with a capital, so one object can hold both.
pub fn configz(settings: &Settings) -> Json {
    let (sync_period, min_sync_period) = settings.sync_periods();
    let ranges = &settings.cluster_cidr.0;
    let merged = [
        ("SyncPeriod", json!(sync_period.to_string())),
        ("MinSyncPeriod", json!(min_sync_period.to_string())),
        ("Linux.MasqueradeAll", json!(settings.masquerades_all())),
        ("DetectLocal.ClusterCIDRs", json!((!ranges.is_empty()).then_some(ranges))),
    ];
    let renamed = fields(settings).filter_map(|(field, value)| Some((go_path(field)?, value)));
    let all = renamed.chain(merged.map(|(path, value)| (path.into(), value)));
    let of_file = file(settings).as_object().cloned().unwrap_or_default();
    json!({ "kubeproxy.config.k8s.io": nest(all.chain(of_file)) })
}

fn go_path(field: &str) -> Option<String> {
    let renamed = field.split('.').map(go_name).collect::<Vec<_>>().join(".");
    match field.split_once('.').unwrap_or(("", field)) {
        (_, "syncPeriod" | "minSyncPeriod" | "masqueradeAll" | "clusterCIDR" | "portRange") => None,
        ("conntrack", _) | (_, "oomScoreAdj") => Some(format!("Linux.{renamed}")),
        ("logging", rest) => Some(format!("Logging.{rest}")),
        (_, "windowsRunAsService") => Some("Windows.RunAsService".into()),
        _ => Some(renamed),
    }
}

fn go_name(key: &str) -> String {
    let starts = ["IPTables", "NFTables", "IPVS", "TCP", "UDP", "OOM", "QPS"];
    let start = starts.into_iter().find(|start| key.starts_with(&start.to_lowercase()));
    let start = start.map_or_else(|| key[..1].to_uppercase(), Into::into);
    format!("{start}{}", &key[start.len()..])
}

fn fields(settings: &Settings) -> impl Iterator<Item = (&'static str, Json)> {
    let fields = TABLE.iter().map(|setting| (setting.field, (setting.get)(settings)));
    fields.filter(|(field, value)| match *field {
        // `vmodule` is not parsed, and its flag and its field differ in syntax.
        "" | "logging.vmodule" => false,
        _ => !field.ends_with(".splitStream") || *value == true,
    })
}

fn nest(fields: impl Iterator<Item = (String, Json)>) -> Json {
    let mut top = json!({});
    for (path, value) in fields {
        *path.split('.').fold(&mut top, |section, key| &mut section[key]) = value;
    }
    top.sort_all_objects();
    top
}
