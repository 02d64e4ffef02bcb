//! Netfilter makes the conntrack entry, so a node's rules meet what they meet under kube-proxy.

/// Makes a module of tests from each function: one for each proxy that it names.
macro_rules! with_proxies {
    ($($test:ident: $($proxy:ident),+;)*) => {$(
        mod $test {
            $(#[test]
            fn $proxy() {
                super::$test(crate::netfilter::$proxy());
            })+
        }
    )*};
}

/// Cases with their names, for [`scene::Scene::run`].
macro_rules! cases {
    ($($case:ident),+ $(,)?) => { &[$((stringify!($case), $case)),+] };
}

mod choices;
pub mod dials;
mod entries;
mod firewalls;
mod leftovers;
mod nat_and_marks;
mod own_sockets;
pub mod rules;
pub mod scene;
mod table;
mod tags;

use tests::Proxy;

fn kube_proxy() -> Proxy {
    Proxy::oracle()
}

fn agent() -> Proxy {
    Proxy::agent()
}
