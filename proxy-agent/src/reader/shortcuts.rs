//! Which shortcuts the programs take, and what keeps the others off.

use anyhow::Result;
use proxy_common::{
    choose::SocketPolicy,
    node::{
        nat::Engine,
        shortcuts::{Permit, Shortcut},
    },
};

use super::Reader;
use crate::bpf::map;

impl Reader {
    pub(crate) fn allows(&self, shortcut: Shortcut) -> Result<bool> {
        let is_running = self.presence()?.is_running;
        Ok(self.pins.map(&map::SHORTCUTS)?.read()?.permit(shortcut).holds(|| is_running))
    }

    pub(crate) fn socket_policy(&self) -> Result<SocketPolicy> {
        let (permit, is_running) =
            (self.pins.map(&map::SHORTCUTS)?.read()?.socket_path, self.presence()?.is_running);
        Ok(SocketPolicy::of(permit, self.nat()?.engine, || is_running))
    }

    /// What keeps a shortcut off, if anything does.
    pub(crate) fn observer_of(&self, shortcut: Shortcut) -> Result<Option<String>> {
        let (shortcuts, engine) = (self.pins.map(&map::SHORTCUTS)?.read()?, self.nat()?.engine);
        let is_wanted = shortcut != Shortcut::Socket || self.settings()?.translate_node_sockets;
        if self.allows(shortcut)? || (engine == Engine::Bpf && !shortcut.is_offload() && is_wanted)
        {
            return Ok(None);
        }
        let observer = self.pins.map(&map::OBSERVERS)?.get(&(shortcut as u32))?;
        let name =
            observer.map(|it| String::from_utf8_lossy(&it.text).trim_end_matches('\0').to_owned());
        Ok(Some(match (name.filter(|name| !name.is_empty()), shortcuts.permit(shortcut)) {
            (Some(name), Permit::Withheld) => name,
            (None, Permit::Withheld) => "a change of the rules that is being analysed".into(),
            _ => "the lack of an agent that follows the node's rules".into(),
        }))
    }
}
