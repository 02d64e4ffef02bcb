//! Gives `proxy_common`'s flow table its maps.

use proxy_common::{
    base::{net::PortRange, platform::Shared},
    flow::{
        Flow, FlowId, FlowKey, Owner, Token, TupleHash,
        table::{FlowSettings, FlowTable, IdPage, InsertError, Node, Record, TableStats},
    },
    node::Timeouts,
};

use crate::{
    kernel::{Handle, Kernel, Lookup, Single, Skb, Table, Update},
    maps::{FLOW_CENSUS, FLOW_FILTER, FLOW_IDS, FLOW_SETTINGS, FLOWS, SETTINGS, TUPLES, V1_FLOWS},
    report,
};

const MINUS_ONE: u64 = u64::MAX;

/// A resize copies an entry to the new map before it deletes it from the old. So a lookup that
/// tries the old one first cannot miss it.
fn find<K, V>(table: Table<K, V>, key: &K) -> Option<Handle<V>> {
    table.previous().and_then(|old| old.find(key)).or_else(|| table.find(key))
}

fn insert<K, V>(table: Table<K, V>, key: &K, value: &V) -> Result<(), InsertError> {
    if table.previous().is_some_and(|old| old.find(key).is_some()) {
        return Err(InsertError::Exists);
    }
    table.current().ok_or(InsertError::Full)?.add(key, value)
}

fn delete<K, V>(table: Table<K, V>, key: &K) -> bool {
    table.previous().is_some_and(|old| old.delete(key))
        || table.current().is_some_and(|map| map.delete(key))
}

fn relocate<K, V>(table: Table<K, V>, key: &K) -> Result<(), InsertError> {
    let Some(old) = table.previous() else { return Ok(()) };
    let Some(value) = old.find(key) else { return Ok(()) };
    table.current().ok_or(InsertError::Full)?.add(key, value.view())?;
    old.delete(key);
    Ok(())
}

fn tally(count: impl FnOnce(&TableStats) -> &u64, change: u64) {
    if let Some(table_stats) = FLOW_CENSUS.value() {
        table_stats.field(count).fetch_add(change);
    }
}

fn id_word(flow: FlowId) -> Option<(Handle<u64>, u64)> {
    let (page, word, bit) = IdPage::place(flow);
    Some((FLOW_IDS.find(&page)?.field(|page| &page.words[word]), bit))
}

impl Record for Handle<Flow> {
    fn swap_token(self, expected: Token, new: Token) -> bool {
        self.field(|flow| &flow.token).swap(expected, new)
    }
}

impl FlowTable for Kernel {
    type Record = Handle<Flow>;

    fn settings(self) -> FlowSettings {
        FLOW_SETTINGS.value().map_or(FlowSettings::default(), |settings| *settings.view())
    }

    fn timeouts(self) -> Timeouts {
        SETTINGS.value().map_or(Timeouts::DEFAULT, |settings| settings.view().node.timeouts)
    }

    fn preferred_ports(self) -> PortRange {
        SETTINGS.value().map_or(PortRange::default(), |settings| settings.view().node.snat_ports)
    }

    fn record(self, flow: FlowId) -> Option<Handle<Flow>> {
        find(FLOWS, &flow)
    }

    fn insert_record(self, flow: &Flow) -> Result<(), InsertError> {
        insert(FLOWS, &flow.id, flow)?;
        tally(|table_stats| &table_stats.flows, 1);
        if let Some(table_stats) = FLOW_CENSUS.value() {
            table_stats.write(|table_stats| table_stats.opened += 1);
        }
        Ok(())
    }

    fn delete_record(self, flow: FlowId) {
        if delete(FLOWS, &flow) {
            tally(|table_stats| &table_stats.flows, MINUS_ONE);
        }
    }

    fn owner(self, tuple: &FlowKey) -> Option<Owner> {
        Some(find(TUPLES, tuple)?.read(|owner| *owner))
    }

    fn insert_tuple(self, tuple: &FlowKey, owner: Owner) -> Result<(), InsertError> {
        insert(TUPLES, tuple, &owner).inspect(|()| tally(|table_stats| &table_stats.tuples, 1))
    }

    fn delete_tuple(self, tuple: &FlowKey) {
        if delete(TUPLES, tuple) {
            tally(|table_stats| &table_stats.tuples, MINUS_ONE);
        }
    }

    fn is_inherited(self, tuple: &FlowKey) -> bool {
        find(V1_FLOWS, tuple).is_some()
    }

    fn move_record(self, flow: FlowId) -> Result<(), InsertError> {
        relocate(FLOWS, &flow)
    }

    fn move_tuple(self, tuple: &FlowKey) -> Result<(), InsertError> {
        relocate(TUPLES, tuple)
    }

    fn cell(self, hash: TupleHash) -> u64 {
        FLOW_FILTER.value().map_or(0, |filter| filter.read(|filter| filter.cells[hash.index()]))
    }

    fn add_to_cell(self, hash: TupleHash, amount: u64) {
        if let Some(filter) = FLOW_FILTER.value() {
            filter.field(|filter| &filter.cells[hash.index()]).fetch_add(amount);
        }
    }

    fn take_id(self, flow: FlowId) -> bool {
        id_word(flow).is_some_and(|(word, bit)| word.fetch_or(bit) & bit == 0)
    }

    fn free_id(self, flow: FlowId) {
        if let Some((word, bit)) = id_word(flow) {
            word.fetch_and(!bit);
        }
    }

    fn ids_around(self, flow: FlowId) -> u64 {
        id_word(flow).map_or(0, |(word, _)| word.read(|word| *word))
    }
}

impl Node for Skb {
    fn has_socket_for(self, tuple: &FlowKey) -> bool {
        self.finds_socket(tuple)
    }

    fn count_allocation(self) {
        report::count(|counters| &mut counters.ports_allocated);
    }

    fn count_collision(self) {
        report::count(|counters| &mut counters.port_collisions);
    }
}
