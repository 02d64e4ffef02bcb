use std::fs;

use tempfile::NamedTempFile;

use super::{Config, arguments, export};
use crate::util::{duration::GoDuration, fuzz};

#[test]
fn no_configuration_causes_a_panic_or_a_hang() {
    let flags = [
        "--hostname-override=here",
        "--cluster-cidr=10.0.0.0/16,fd00::/48",
        "--nodeport-addresses=192.0.2.0/24",
        "--feature-gates=AllBeta=true",
        "--iptables-sync-period=1h2m3.5s",
    ];
    let every_field =
        export::file(&Config::load(&arguments::flags(&flags).unwrap()).unwrap().settings);
    let examples = [
        serde_saphyr::to_string(&every_field).unwrap(),
        serde_json::to_string(&every_field).unwrap(),
    ];
    let file = NamedTempFile::new().unwrap();
    let flags = arguments::flags(&["--config", file.path().to_str().unwrap()]).unwrap();
    fuzz::run(&examples, move |input| {
        fs::write(&file, input).unwrap();
        Config::load(&flags).map(|config| config.configz()).is_ok()
    });
}

#[test]
fn a_duration_is_refused_or_reads_back_as_it_prints() {
    let examples = ["0", "1h2m3.5s", "+.5ms", "1\u{b5}s", "2562047h47m16.854775807s"];
    fuzz::run(&examples.map(String::from), |input| {
        let duration = String::from_utf8_lossy(input).parse::<GoDuration>();
        duration.inspect(|read| assert_eq!(read.to_string().parse().as_ref(), Ok(read))).is_ok()
    });
}
