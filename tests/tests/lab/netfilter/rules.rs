//! Other software's nftables rules, and what conntrack holds.

use tests::{Dual, Family, Host, eventually};

/// The table `inet neighbour`, until it is dropped.
pub struct Rules<'a>(&'a Host);

impl<'a> Rules<'a> {
    #[track_caller]
    pub fn load(host: &'a Host, parts: &[String]) -> Self {
        let table = format!("table inet neighbour {{\ncounter seen {{ }}\n{}}}\n", parts.concat());
        host.write("/run/neighbour.nft", table);
        host.sh("nft -f /run/neighbour.nft");
        Self(host)
    }

    /// How many packets have met `counter name seen`.
    pub fn seen(&self) -> usize {
        let counter = self.0.sh("nft list counter inet neighbour seen");
        let mut words = counter.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn wait_until_seen(&self, packets: usize) {
        eventually(&format!("a rule to count {packets} packets"), || match self.seen() {
            seen if seen < packets => Err(format!("it counted {seen}")),
            _ => Ok(()),
        });
    }
}

impl Drop for Rules<'_> {
    fn drop(&mut self) {
        _ = self.0.command("nft").arg("delete table inet neighbour").output();
    }
}

/// A base chain, for a `head` such as `filter hook forward priority 0`. Neighbour discovery passes.
pub fn chain(head: &str, rules: &str) -> String {
    let name: String = head.chars().filter(char::is_ascii_alphanumeric).collect();
    format!("chain {name} {{\ntype {head}\nmeta l4proto ipv6-icmp accept\n{rules}\n}}\n")
}

/// A rule for each family, from the keyword `ip` or `ip6` and the family.
pub fn in_both(rule: impl Fn(&str, Family) -> String) -> String {
    let keywords = Dual { v4: "ip", v6: "ip6" };
    Family::BOTH.map(|family| rule(keywords.get(family), family) + "\n").concat()
}

/// Rules for the packets from a host.
pub fn from(host: &Host, action: &str) -> String {
    in_both(|ip, family| format!("{ip} saddr {} {action}", host.ip(family)))
}

/// Rules for the packets to a host.
pub fn to(host: &Host, action: &str) -> String {
    in_both(|ip, family| format!("{ip} daddr {} {action}", host.ip(family)))
}

/// The entries that `conntrack -L` lists with these filters.
pub fn entries(node: &Host, family: Family, filters: &str) -> Vec<String> {
    let family = family.to_string().to_lowercase();
    node.sh(&format!("conntrack -L -f {family} {filters}")).lines().map(String::from).collect()
}
