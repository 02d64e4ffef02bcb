//! Takes over the flows of a release that has version 1 of the flow table.
//!
//! Hooks change programs one by one, but all must change tables at the same instant. So each first
//! gets [`hand_over`], which runs the earlier release's program until the agent sets one flag. From
//! then on it imports a packet's flow, if that has yet to be done, and runs ours.

use core::ops::ControlFlow;

use proxy_common::{
    base::{
        drop::DropReason,
        platform::{Platform, Shared},
    },
    catalog::{Link, handover_slot},
    flow::{
        Flow, FlowKey, Hook, Masquerade, Token, Tuple,
        table::{InsertError, adopt},
        v1::{BATCH_HEADER, Entry, Kind},
    },
    node::nat::Path,
};

use crate::{
    kernel::{Frame, Handle, Kernel, Lookup, Single, Skb, Update, Verdict},
    maps::{HANDED_OVER, HANDOVER, V1_FLOWS, scratch},
    parse::{Content, Packet, Quote, wire::size},
    report,
};

#[repr(C)]
struct Locals {
    packet: Packet,
    quote: Quote,
    import: Import,
}

#[repr(C)]
struct Import {
    /// The key of the entry at hand.
    key: FlowKey,
    draft: Flow,
}

scratch!(LOCALS, "handover_locals", Locals);
// On older kernels a packet's program can interrupt one that the agent runs.
scratch!(BATCH_LOCALS, "import_locals", Import);

pub fn hand_over(skb: Skb, hook: Hook, link: Link) -> Verdict {
    let is_handed_over = HANDED_OVER.value().is_some_and(|flag| *flag.view());
    if is_handed_over && LOCALS.with(|locals| import_for_packet(skb, hook, link, locals).is_err()) {
        return Verdict::Drop;
    }
    skb.tail_call(&HANDOVER, handover_slot(hook, link, is_handed_over));
    Verdict::Pass
}

fn import_for_packet(
    skb: Skb,
    hook: Hook,
    link: Link,
    Locals { packet, quote, import }: &mut Locals,
) -> Result<(), report::Dropped> {
    let is_parsed = skb.family().is_some_and(|family| packet.parse(skb, hook, link, family));
    let key = match packet.content {
        _ if !is_parsed => return Ok(()),
        Content::Transport | Content::Truncated => &packet.key,
        Content::IcmpError if quote.parse(skb, packet).is_some() => &quote.answer,
        _ => return Ok(()),
    };
    // The packet's flow may be known by its tuple or the reverse, and at either hook.
    let mut outcome = Ok(());
    Kernel.repeat(4, |variant| {
        if variant & 1 == 0 {
            import.key = *key
        } else {
            import.key.set_to_answer(key)
        }
        import.key.hook = if variant & 2 == 0 { Hook::Ingress } else { Hook::Egress };
        outcome = import.run();
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    outcome.map_err(|reason| report::dropped(key, Default::default(), Path::Packet, reason))
}

/// Imports the flows of the keys that the agent passes as a packet. Returns how many failed.
pub fn import_batch(skb: Skb) -> u32 {
    let count = skb.len().saturating_sub(BATCH_HEADER) / size::<FlowKey>();
    BATCH_LOCALS.borrow(|import| import_keys(skb, count, import)).unwrap_or(count)
}

fn import_keys(skb: Skb, count: u32, import: &mut Import) -> u32 {
    let mut failures = 0;
    Kernel.repeat(count, |index| {
        let offset = BATCH_HEADER + index * size::<FlowKey>();
        let is_done =
            skb.load_from_agent(offset, &mut import.key).is_some() && import.run().is_ok();
        failures += u32::from(!is_done);
        ControlFlow::Continue(())
    });
    failures
}

/// Version 1 copied entries in a resize, and only the copy in the new map is up to date.
#[inline(never)]
fn entry(key: &FlowKey) -> Option<Handle<Entry>> {
    V1_FLOWS.find(key).or_else(|| V1_FLOWS.previous()?.find(key))
}

#[inline(never)]
fn delete(key: &FlowKey) {
    for map in [V1_FLOWS.previous(), V1_FLOWS.current()].into_iter().flatten() {
        map.delete(key);
    }
}

impl Import {
    /// Moves the connection that has an entry with `self.key`, if there is one. The entries go
    /// only after the flow has come, so whoever finds none may rely on the new table.
    fn run(&mut self) -> Result<(), DropReason> {
        /// Three steps lead to a connection's first entry. The rest wait for another importer.
        const TURNS: u32 = 1 << 14;
        let mut outcome = Err(DropReason::Changing);
        Kernel.repeat(TURNS, |_| {
            let Some(entry) = entry(&self.key) else {
                outcome = Ok(());
                return ControlFlow::Break(());
            };
            let token = entry.read(|entry| entry.token);
            let lock = entry.field(|entry| &entry.token);
            if entry.read(|entry| entry.lead_to_first(&mut self.key))
                || token == Token::RETIRED
                || !lock.swap(token, Token::RETIRED)
            {
                return ControlFlow::Continue(());
            }
            outcome = self.convert(entry, token);
            if outcome.is_err() {
                lock.swap(Token::RETIRED, token);
            }
            ControlFlow::Break(())
        });
        outcome
    }

    fn convert(&mut self, request: Handle<Entry>, token: Token) -> Result<(), DropReason> {
        if self.draft(request, token).is_some() {
            match adopt(Kernel, &mut self.draft) {
                // At the instant of the switch, both releases opened a flow with this tuple.
                Ok(()) | Err(InsertError::Exists) => {}
                Err(error) => return Err(error.into()),
            }
            if self.draft.masquerade == Masquerade::Bound {
                self.draft.tuple(Tuple::MasqueradedReply, &mut self.key);
                delete(&self.key);
                request.view().masquerade_key(&mut self.key);
                delete(&self.key);
            }
            self.draft.tuple(Tuple::Reply, &mut self.key);
            delete(&self.key);
        }
        delete(&self.draft.original);
        Ok(())
    }

    /// `None` if the entry is the remains of a flow.
    #[inline(never)]
    fn draft(&mut self, request: Handle<Entry>, token: Token) -> Option<()> {
        let request = request.view();
        self.draft.reset(&self.key, Default::default(), request.created);
        self.key.set_to_answer(&request.to);
        let reply = entry(&self.key).filter(|reply| reply.view().token == token)?;
        self.draft.import(request, reply.view());
        request.masquerade_key(&mut self.key);
        if self.draft.masquerade == Masquerade::Pending
            && let Some(snat) = entry(&self.key).filter(|it| it.view().kind == Kind::Masquerade)
        {
            self.draft.import_masquerade(snat.view());
        }
        Some(())
    }
}
