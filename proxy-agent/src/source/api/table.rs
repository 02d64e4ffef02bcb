//! Nodes as the rows that `kubectl get nodes` shows. A row is a small part of a Node, but has only the
//! first address of each type.

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

pub const MEDIA_TYPE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1,application/json";

/// The names of the columns, which a list has before its rows.
#[derive(Default)]
pub struct Columns(Vec<String>);

/// A column's definition or a row in a list, or a table of one row in a watch. A server without
/// tables sends Nodes, which have none of these fields.
#[derive(Deserialize)]
struct Part {
    name: Option<String>,
    cells: Option<Vec<Value>>,
    rows: Option<Vec<Part>>,
}

pub enum Item {
    /// What a row tells of its Node.
    Node(Value),
    Column,
    NoTable,
}

impl Columns {
    pub fn read(&mut self, json: &RawValue) -> Item {
        let Ok(Part { name, cells, rows }) = Part::deserialize(json) else { return Item::NoTable };
        match (name, cells.or_else(|| rows?.pop()?.cells)) {
            (_, Some(cells)) => Item::Node(self.node(&cells)),
            (Some(name), _) => {
                self.0.push(name);
                Item::Column
            }
            _ => Item::NoTable,
        }
    }

    fn node(&self, cells: &[Value]) -> Value {
        let cell = |name| cells.get(self.0.iter().position(|it| it == name)?);
        let addresses = [("InternalIP", "Internal-IP"), ("ExternalIP", "External-IP")];
        let addresses = addresses.into_iter().filter_map(|(kind, column)| {
            Some(json!({ "type": kind, "address": cell(column).filter(|&it| it != "<none>")? }))
        });
        json!({
            "metadata": { "name": cell("Name") },
            "status": { "addresses": Vec::from_iter(addresses) },
        })
    }
}
