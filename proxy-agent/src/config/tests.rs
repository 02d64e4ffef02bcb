use std::os::unix::fs::symlink;

use futures::FutureExt;
use serde_json::json;
use tempfile::NamedTempFile;

use super::*;
use crate::config::arguments;
use crate::problems::Problems;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn from_flags(arguments: &[&str]) -> Result<Config> {
    Config::load(&arguments::flags(arguments)?)
}

fn from_text(text: &str, arguments: &[&str]) -> Result<Config> {
    let file = NamedTempFile::new()?;
    fs::write(&file, text)?;
    from_flags(&[&["--config", file.path().to_str().unwrap()], arguments].concat())
}

fn from_file(fields: &str, arguments: &[&str]) -> Result<Config> {
    from_text(&format!("{HEAD}{fields}"), arguments)
}

fn written(config: &Config) -> String {
    let file = NamedTempFile::new().unwrap();
    config.write_to(file.path()).unwrap();
    fs::read_to_string(file).unwrap()
}

#[test]
fn the_zero_values_that_kubeadm_writes_mean_the_defaults() {
    let zeros = r#"
bindAddress: 0.0.0.0
clientConnection: {acceptContentTypes: "", burst: 0, contentType: "", kubeconfig: "", qps: 0}
configSyncPeriod: 0s
conntrack: {maxPerCore: null, min: null, tcpEstablishedTimeout: null, udpTimeout: 0s}
detectLocalMode: ""
healthzBindAddress: ""
iptables: {localhostNodePorts: null, masqueradeBit: null, minSyncPeriod: 0s, syncPeriod: 0s}
ipvs: {excludeCIDRs: null, minSyncPeriod: 0s, syncPeriod: 0s}
logging: {flushFrequency: 0, options: {json: {infoBufferSize: "0"}}, verbosity: 0}
mode: ""
nodePortAddresses: null
oomScoreAdj: null
winkernel:
"#;
    let config = from_file(zeros, &[]).unwrap();
    assert_eq!(config.settings, from_flags(&[]).unwrap().settings);
    assert_eq!(config.warnings, [""; 0]);
    assert_eq!(config.sync_period, Duration::from_secs(30));
    assert_eq!(config.healthz_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(config.metrics_address, "127.0.0.1:10249".parse().ok());
    assert_eq!((config.oom_score_adj, config.conntrack.max_per_core), (-999, 32768));
    assert!(config.node_policy.localhost_node_ports);
}

#[test]
fn zero_is_real_for_conntrack_and_the_oom_score() {
    let zeros = "oomScoreAdj: 0\nconntrack:\n  {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, \
                 tcpCloseWaitTimeout: \"0\"}";
    let config = from_file(zeros, &[]).unwrap();
    assert_eq!((config.oom_score_adj, config.conntrack), (0, Conntrack::default()));
}

#[test]
fn a_file_replaces_all_flags_but_the_host_name_logging_and_ours() {
    let flags = ["--hostname-override= Node-B ", "-v=3", "--kubeconfig=k", "--algorithm=maglev"];
    let config = from_file("hostnameOverride: a\nlogging: {verbosity: 1}", &flags).unwrap();
    assert_eq!((config.node_name.as_str(), config.verbosity), ("node-b", 3));
    assert_eq!((config.kubeconfig, config.algorithm), (None, Algorithm::Maglev));
    assert_eq!(config.warnings, ["ignoring flags that --config replaces: --kubeconfig"]);
    assert_eq!(from_file("hostnameOverride: a", &["--hostname-override="]).unwrap().node_name, "a");
}

#[test]
fn each_scheduler_of_ipvs_has_its_algorithm() {
    for (schedulers, algorithm) in [
        ("rr wrr", Algorithm::RoundRobin),
        ("lc wlc sed nq twos", Algorithm::LeastConnections),
        ("sh", Algorithm::SourceHash),
        ("mh dh lblc lblcr", Algorithm::Maglev),
        ("fo ovf", Algorithm::Random),
    ] {
        for scheduler in schedulers.split(' ') {
            let file = format!("mode: ipvs\nipvs: {{scheduler: {scheduler}}}");
            assert_eq!(from_file(&file, &[]).unwrap().algorithm, algorithm, "{scheduler}");
        }
    }
}

#[test]
fn the_mode_selects_sections_and_defaults() {
    let sections = "iptables: {syncPeriod: 1s}\nipvs: {syncPeriod: 2s, scheduler: mh}\n\
                    nftables: {syncPeriod: 3s, masqueradeAll: yes}";
    for (mode, seconds, masquerade_all, localhost, primary, algorithm) in [
        ("iptables", 1, false, true, false, Algorithm::Random),
        ("ipvs", 2, false, false, false, Algorithm::Maglev),
        ("nftables", 3, true, false, true, Algorithm::Random),
    ] {
        let config = from_file(&format!("mode: {mode}\n{sections}"), &[]).unwrap();
        let policy = &config.node_policy;
        assert_eq!((config.sync_period.as_secs(), config.algorithm), (seconds, algorithm));
        assert_eq!(
            (policy.masquerade_all, policy.localhost_node_ports),
            (masquerade_all, localhost)
        );
        assert_eq!(policy.node_port_addresses.primary, primary);
    }
    let flags = ["--proxy-mode=nftables", "--masquerade-all", "--iptables-sync-period=7s"];
    let config = from_flags(&flags).unwrap();
    assert_eq!((config.sync_period.as_secs(), config.node_policy.masquerade_all), (7, true));
}

#[test]
fn node_port_keywords_mix_with_each_other_and_with_ranges() {
    let gate = "mode: nftables\nfeatureGates: {KubeProxyNFTablesLocalhostNodePorts: true}";
    let addresses = ["10.0.0.1", "127.0.0.1", "192.0.2.1", "fd00::2"];
    for (more, list, served) in [
        ("", "[primary]", [true, false, false, false]),
        ("", "[localhost]", [false, true, false, false]),
        ("", "[all]", [true; 4]),
        ("", "[primary, localhost]", [true, true, false, false]),
        ("", "[primary, 192.0.2.0/24]", [true, false, true, false]),
        ("", "[192.0.2.0/24]", [false, false, true, true]),
        ("mode: nftables", "[primary, localhost]", [true, false, false, false]),
        (gate, "[primary, localhost]", [true, true, false, false]),
        (gate, "[all]", [true, false, true, true]),
    ] {
        let config = from_file(&format!("nodePortAddresses: {list}\n{more}"), &[]).unwrap();
        let policy =
            NodePolicy { node_ips: vec![addresses[0].parse().unwrap()], ..config.node_policy };
        let found = addresses.map(|ip| policy.serves_node_ports(ip.parse().unwrap()));
        assert_eq!(found, served, "{list} {more}");
    }
}

#[test]
fn flags_have_the_syntax_of_go() {
    let config = from_flags(&[
        "--oom_score_adj",
        "-5",
        "--v=1",
        "-v",
        "2",
        "--iptables-localhost-nodeports=False",
        "--nodeport-addresses=10.0.0.0/8",
        "--nodeport-addresses=fd00::/8",
        "--feature-gates=PreferSameTrafficDistribution=false",
        "--exclude-cidrs=10.96.0.10/32,fd00::a/128",
    ]);
    let config = config.unwrap();
    assert_eq!(
        from_flags(&["--bind-address=10.0.0.011"]).unwrap().primary_ip,
        "10.0.0.11".parse().ok()
    );
    let ranges = value::cidrs("10.0.0.0/8,fd00::/8").unwrap();
    assert_eq!((config.oom_score_adj, config.verbosity, config.exclude_cidrs.len()), (-5, 2, 2));
    assert_eq!(
        config.node_policy.node_port_addresses,
        NodePortAddresses { ranges, primary: false }
    );
    assert!(!config.node_policy.localhost_node_ports && !config.prefer_same_traffic_distribution);
}

#[test]
fn listeners_get_the_missing_parts_of_their_addresses() {
    for (config, healthz, metrics) in [
        (from_file("bindAddress: '::'", &[]), "[::]:10256", "[::1]:10249"),
        (from_file("metricsBindAddress: 0.0.0.0", &[]), "0.0.0.0:10256", "0.0.0.0:10249"),
        (
            from_flags(&["--healthz-bind-address=::1", "--healthz-port=1"]),
            "[::1]:1",
            "127.0.0.1:10249",
        ),
        (from_flags(&["--healthz-port=0", "--metrics-bind-address=[::]:2"]), "", "[::]:2"),
    ] {
        let config = config.unwrap();
        assert_eq!(config.healthz_address, healthz.parse().ok());
        assert_eq!(config.metrics_address, metrics.parse().ok());
    }
}

#[test]
fn what_is_ignored_is_named_once_and_stops_nothing() {
    let fields = "ipvs: {strictARP: true, \"x\\e\": 1}\nfeatureGates: {New: true}\nMode: ipvs\n\
                  oomScoreAdj: 1\noomScoreAdj: 2";
    let config = from_file(fields, &["--log-flush-frequency=1s"]).unwrap();
    assert_eq!(config.oom_score_adj, 2);
    assert!(config.warnings[0].contains(":7: duplicate"), "{:?}", config.warnings);
    let expected = [
        "ignoring the unknown field \"Mode\"",
        "ignoring the unknown field \"ipvs.x\\u{1b}\"",
        "ignoring settings that have no meaning here: \
         ipvs.strictARP, --log-flush-frequency, feature gate New",
    ];
    assert_eq!(config.warnings[1..], expected);
    assert!(
        from_flags(&["--logtostderr", "--log_file=x"]).unwrap().warnings[0].contains("--log-file")
    );
}

#[test]
fn errors_name_the_setting_the_value_and_what_is_allowed() {
    for (fields, message) in [
        ("mode: userspace", r#"mode cannot be "userspace": use one of "iptables", "ipvs""#),
        ("oomScoreAdj: 1001", r#"oomScoreAdj cannot be "1001": use a whole number from -1000 to"#),
        ("oomScoreAdj: '1'", r#"oomScoreAdj cannot be "1": use a number, without quotes"#),
        ("iptables: {syncPeriod: 30}", "iptables.syncPeriod cannot be 30: use a duration with"),
        ("iptables: {syncPeriod: 1d}", r#"iptables.syncPeriod cannot be "1d": use numbers with"#),
        ("iptables: 3", "iptables cannot be 3: put fields under it"),
        ("clusterCIDR: 10.0.0.0", r#"clusterCIDR cannot be "10.0.0.0": use ranges"#),
        ("clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "use one range for each family"),
        ("nodePortAddresses: [primary, local]", "or primary, localhost or all"),
        (
            "detectLocalMode: BridgeInterface",
            "detectLocal.bridgeInterface (--pod-bridge-interface)",
        ),
        ("healthzBindAddress: localhost:1", r#"cannot be "localhost:1": use an IP address"#),
        ("hostnameOverride: ' '", "set --hostname-override"),
    ] {
        let error = format!("{:#}", from_file(fields, &[]).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
    for (config, message) in [
        (from_flags(&["--iptables-sync-period=0"]), "--iptables-sync-period cannot be 0"),
        (from_flags(&["--conntrack-min", "-1"]), r#"--conntrack-min cannot be "-1""#),
        (from_text("", &[]), "holds no fields"),
        (from_text("mode: ipvs", &[]), "apiVersion is missing"),
        (from_text(&HEAD.replace("KubeProxy", "Kubelet"), &[]), "use KubeProxyConfiguration"),
    ] {
        let error = format!("{:#}", config.unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_written_file_reads_back_the_same() {
    for mode in ["iptables", "ipvs", "nftables"] {
        let flags = [
            &format!("--proxy-mode={mode}"),
            "--hostname-override=123",
            "--bind-address=fd00::1",
            "--cluster-cidr=10.0.0.0/8,fd00::/8",
            "--masquerade-all",
            "--pod-bridge-interface=no",
            "--conntrack-tcp-timeout-established=0",
            "--feature-gates=A=true",
        ];
        let text = written(&from_flags(&flags).unwrap());
        assert_eq!(written(&from_text(&text, &[]).unwrap()), text);
    }
}

#[test]
fn configz_has_the_layout_of_kube_proxy() {
    let configz = from_flags(&["--cluster-cidr=10.0.0.0/8", "--masquerade-all"]).unwrap().configz();
    for (path, value) in [
        ("Mode", json!("iptables")),
        ("SyncPeriod", json!("30s")),
        ("IPTables", json!({"LocalhostNodePorts": true, "MasqueradeBit": 14})),
        ("Linux/MasqueradeAll", json!(true)),
        ("Linux/OOMScoreAdj", json!(-999)),
        ("Linux/Conntrack/TCPCloseWaitTimeout", json!("1h0m0s")),
        ("DetectLocal/ClusterCIDRs", json!(["10.0.0.0/8"])),
        ("ClientConnection/QPS", json!(5)),
        ("Logging/format", json!("text")),
    ] {
        assert_eq!(configz.pointer(&format!("/kubeproxy.config.k8s.io/{path}")), Some(&value));
    }
}

#[test]
fn the_manual_has_every_field() {
    let manual = include_str!("../../../docs/configuration.md");
    for field in TABLE.iter().map(|setting| setting.field).filter(|field| !field.is_empty()) {
        assert!(manual.contains(&format!("`{field}`")), "{field}");
    }
}

#[tokio::test]
async fn a_change_of_the_file_is_noticed_however_it_is_made() {
    fn publish(folder: &Path, version: &str, text: &str) {
        fs::create_dir(folder.join(version)).unwrap();
        fs::write(folder.join(version).join("config"), text).unwrap();
        symlink(version, folder.join("..new")).unwrap();
        fs::rename(folder.join("..new"), folder.join("..data")).unwrap();
    }
    let changes: [fn(&Path, &str); 3] = [
        |folder, text| publish(folder, "..2", text),
        |folder, text| fs::write(folder.join("config"), text).unwrap(),
        |folder, text| {
            fs::write(folder.join("new"), text).unwrap();
            fs::rename(folder.join("new"), folder.join("config")).unwrap();
        },
    ];
    for change in changes {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config");
        publish(folder.path(), "..1", HEAD);
        symlink("..data/config", &path).unwrap();
        let config = from_flags(&["--config", path.to_str().unwrap()]).unwrap();

        // The first poll sets the watch and compares the file.
        fs::write(&path, format!("{HEAD}mode: broken")).unwrap();
        let (problems, reloads) = (Problems::default(), tokio::sync::watch::channel(()).1);
        assert!(config.file_changed(&problems, reloads.clone()).now_or_never().is_none());
        assert_eq!(problems.count("configuration"), 1);
        fs::write(&path, HEAD).unwrap();
        let mut changed = std::pin::pin!(config.file_changed(&problems, reloads));
        assert!(futures::poll!(&mut changed).is_pending());
        assert_eq!(problems.count("configuration"), 0);

        change(folder.path(), &format!("{HEAD}mode: ipvs"));
        tokio::time::timeout(Duration::from_secs(60), changed).await.unwrap();
    }
}
