//! Which HTTP proxy leads to the API server, by the rules of Go and of client-go.

use std::{env, net::IpAddr};

use anyhow::{Context, Result};
use http::Uri;
use ipnet::IpNet;

pub const VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];

pub fn from_environment(server: &Uri) -> Result<Option<Uri>> {
    choose(server, |name| env::var(name).ok())
}

fn choose(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Uri>> {
    let either_case = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|it| !it.is_empty())
    };
    let (name, usual_port) =
        if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let server =
        Server { ip: host.parse().ok(), host, port: server.port_u16().unwrap_or(usual_port) };
    let exemptions = either_case("NO_PROXY").unwrap_or_default().to_lowercase();
    if server.is_loopback() || exemptions.split(',').any(|item| server.matches(item.trim())) {
        return Ok(None);
    }
    let parse = |url: String| {
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        // The error leaves the value out, because it may hold a password.
        url.parse()
            .ok()
            .with_context(|| format!("{name} is not a URL; write it as http://HOST:PORT"))
    };
    either_case(name).map(parse).transpose()
}

struct Server {
    host: String,
    ip: Option<IpAddr>,
    port: u16,
}

impl Server {
    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip.is_some_and(|ip| ip.is_loopback())
    }

    /// Whether one item of `NO_PROXY` matches the server.
    fn matches(&self, item: &str) -> bool {
        if let Ok(range) = item.parse::<IpNet>() {
            return self.ip.is_some_and(|ip| range.contains(&ip));
        }
        let (host, port) = match item.rsplit_once(':') {
            Some((host, port)) if item.parse::<IpAddr>().is_err() => (host, port),
            _ => (item, ""),
        };
        let domain = host.strip_prefix('*').filter(|it| it.starts_with('.')).unwrap_or(host);
        let is_host = match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => self.ip == Some(ip),
            _ if domain.is_empty() || self.ip.is_some() => false,
            _ if domain.starts_with('.') => self.host.ends_with(domain),
            _ => self.host == domain || self.host.ends_with(&format!(".{domain}")),
        };
        item == "*" || (is_host && (port.is_empty() || port.parse() == Ok(self.port)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(server: &str, https_proxy: &str, no_proxy: &str) -> Result<Option<String>> {
        let variable = |name: &str| match name {
            "https_proxy" => Some(https_proxy.to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        Ok(choose(&server.parse()?, variable)?.map(|url| url.to_string()))
    }

    #[test]
    fn exemptions_are_those_of_go() {
        for (server, no_proxy, is_exempt) in [
            ("https://api.example.com", "", false),
            ("https://api.example.com", "a,, Example.com ,", true),
            ("https://example.com", "example.com", true),
            ("https://example.com", ".example.com", false),
            ("https://api.example.com", "*.example.com", true),
            ("https://badexample.com", "example.com", false),
            ("https://example.com:6443", "example.com:6443", true),
            ("https://example.com", "example.com:6443", false),
            ("https://example.com", "*", true),
            ("https://10.1.2.3:6443", "10.0.0.0/8", true),
            ("https://10.1.2.3:6443", "10.1.2.3:443,.3", false),
            ("https://[fd00::1]:6443", "fd00::/8", true),
            ("https://[fd00::1]:6443", "fd00::1", true),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", true),
            ("https://127.0.0.2", "", true),
            ("https://[::1]", "", true),
            ("https://localhost", "", true),
            ("http://example.com", "", true),
        ] {
            let expected = (!is_exempt).then(|| "http://proxy:3128/".into());
            assert_eq!(
                proxy(server, "proxy:3128", no_proxy).unwrap(),
                expected,
                "{server} {no_proxy}"
            );
        }
    }

    #[test]
    fn a_broken_address_is_named_without_its_value() {
        let error = format!("{:#}", proxy("https://api", "me:secret@ proxy", "").unwrap_err());
        assert!(error.contains("HTTPS_PROXY") && !error.contains("secret"), "{error}");
    }
}
