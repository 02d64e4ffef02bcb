//! Finds the variables that look like ours and are not.

use std::ffi::OsStr;

use crate::util::printable::Printable;

const PREFIX: &str = "KUBE_EBPF_PROXY_";

/// A warning for each of `names` that has our prefix and is not `known`.
pub fn unknown(names: impl Iterator<Item = impl AsRef<OsStr>>, known: &[String]) -> Vec<String> {
    let names = names.map(|name| name.as_ref().to_string_lossy().into_owned());
    let unknown = names.filter(|name| {
        name.to_uppercase().starts_with(PREFIX) && !known.contains(name) && !is_service_link(name)
    });
    let warning = |name: String| {
        let distance = |known: &&String| strsim::damerau_levenshtein(known, &name.to_uppercase());
        let hint = match known.iter().min_by_key(distance).filter(|it| distance(it) <= 3) {
            Some(nearest) => format!("did you mean {nearest}?"),
            None => "--help lists those that exist".into(),
        };
        format!("ignoring the unknown variable {}; {hint}", Printable(&name))
    };
    unknown.map(warning).collect()
}

/// The kubelet sets such variables for each Service whose name begins with ours.
fn is_service_link(name: &str) -> bool {
    let has_port = |(_, rest): (_, &str)| rest.starts_with(|it: char| it.is_ascii_digit());
    name.contains("_SERVICE_")
        || name.ends_with("_PORT")
        || name.split_once("_PORT_").is_some_and(has_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stranger_with_our_prefix_is_named() {
        let known = ["NAT", "SOCKET_LB"].map(|name| format!("{PREFIX}{name}"));
        let warn = |name: &str| unknown([format!("{PREFIX}{name}")].iter(), &known).concat();
        assert!(warn("SOCKETLB").ends_with("did you mean KUBE_EBPF_PROXY_SOCKET_LB?"));
        assert!(warn("nat").ends_with("did you mean KUBE_EBPF_PROXY_NAT?"));
        assert!(warn("TURBO_MODE").contains("--help"));
        for quiet in ["NAT", "SERVICE_HOST", "METRICS_PORT", "PORT_10249_TCP_ADDR"] {
            assert_eq!(warn(quiet), "");
        }
        assert!(unknown(["PATH"].iter(), &known).is_empty());
    }
}
