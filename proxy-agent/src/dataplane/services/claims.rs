//! Which Service has each frontend, when several want the same address and port.

use std::collections::HashMap;

use proxy_common::service::{Frontend, FrontendKey};

use crate::model::ObjectName;

/// Who wants each frontend, the owner first.
#[derive(Default)]
pub struct Claims(HashMap<FrontendKey, Vec<(ObjectName, Frontend)>>);

impl Claims {
    pub fn keys(&self) -> impl Iterator<Item = FrontendKey> {
        self.0.keys().copied()
    }

    pub fn owner(&self, key: &FrontendKey) -> Option<&ObjectName> {
        Some(&self.0.get(key)?.first()?.0)
    }

    /// The owner's frontend.
    pub fn frontend(&self, key: &FrontendKey) -> Option<Frontend> {
        Some(self.0.get(key)?.first()?.1)
    }

    /// Makes, changes or withdraws a claim. The order of claims is the same on every node, and no
    /// external address displaces a ClusterIP.
    pub fn set(&mut self, key: &FrontendKey, name: &ObjectName, frontend: Option<&Frontend>) {
        let claims = self.0.entry(*key).or_insert_with(|| Vec::with_capacity(1));
        let rivals = claims.len();
        claims.retain(|(claimant, _)| claimant != name);
        claims.extend(frontend.map(|frontend| (name.clone(), *frontend)));
        claims.sort_by(|a, b| (a.1.kind, &a.0).cmp(&(b.1.kind, &b.0)));
        match &claims[..] {
            [] => _ = self.0.remove(key),
            [(owner, _), (loser, _), ..] if claims.len() > rivals => {
                let (address, port, protocol) = (key.addr, key.port, key.protocol);
                tracing::warn!(
                    "Services {owner} and {loser} both claim {address:?} port {port}/{protocol}; the first has it until one changes"
                );
            }
            _ => {}
        }
    }
}
