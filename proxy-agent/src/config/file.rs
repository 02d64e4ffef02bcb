//! Reads the fields of a `KubeProxyConfiguration`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value as Json};
use serde_saphyr::DuplicateKeyPolicy;

use super::{
    settings::{Given, Setting, TABLE, Written},
    value::Shape,
};
use crate::util::{document::Document, duration::GoDuration, printable::Printable};

const MAX_MIB: u64 = 1;

pub const HEADER: [(&str, &str); 2] =
    [("apiVersion", "kubeproxy.config.k8s.io/v1alpha1"), ("kind", "KubeProxyConfiguration")];

#[derive(Default)]
pub struct File {
    pub text: String,
    pub given: Given,
    pub warnings: Vec<String>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let document = Document::read(path, MAX_MIB)?;
        let mut file = Self { text: document.text().into(), ..Self::default() };
        let documents = match document.parse() {
            // As in kube-proxy, a duplicate key is no error.
            Err(error) if error.is_duplicate_key() => {
                file.warnings.push(format!("{error}; the last value counts"));
                let last_wins = serde_saphyr::options! {
                    duplicate_keys: DuplicateKeyPolicy::LastWins,
                    leading_zero_numbers_as_strings: true,
                };
                serde_saphyr::from_str_multiple_with_options(&file.text, last_wins)
                    .or(Err(error))?
            }
            documents => documents?,
        };
        file.add_documents(documents).with_context(|| path.display().to_string())?;
        Ok(file)
    }

    fn add_documents(&mut self, documents: Vec<Json>) -> Result<()> {
        if documents.len() > 1 {
            self.warnings.push("only the first document of the configuration file counts".into());
        }
        let Some(Json::Object(mut top)) = documents.into_iter().next() else {
            bail!("the file holds no fields: write a KubeProxyConfiguration in YAML or JSON");
        };
        for (field, wanted) in HEADER {
            match top.remove(field) {
                Some(found) if found == wanted => {}
                Some(found) => bail!("{field} cannot be {}: use {wanted}", shown(&found)),
                None => bail!("{field} is missing: add \"{field}: {wanted}\""),
            }
        }
        self.add_section("", top)
    }

    fn add_section(&mut self, prefix: &str, section: Map<String, Json>) -> Result<()> {
        for (key, value) in section {
            let name = format!("{prefix}{key}");
            let inner = format!("{name}.");
            let known = || TABLE.iter().filter(|_| !key.is_empty() && !key.contains('.'));
            if let Some(setting) = known().find(|setting| setting.field == name) {
                if let Some(text) = text(setting, &value)? {
                    self.given.insert(setting.id, Written { name, text });
                }
            } else if !known().any(|setting| setting.field.starts_with(&inner)) {
                self.warnings.push(format!("ignoring the unknown field \"{}\"", Printable(&name)));
            } else if let Json::Object(section) = value {
                self.add_section(&inner, section)?;
            } else {
                ensure!(value.is_null(), "{name} cannot be {}: put fields under it", shown(&value));
            }
        }
        Ok(())
    }
}

fn shown(value: &Json) -> String {
    Printable(&value.to_string()).to_string()
}

/// A field's value in the syntax of a flag, or nothing if the value stands for the default.
fn text(setting: &Setting, value: &Json) -> Result<Option<String>> {
    let joined = |items: Option<Vec<String>>| items.map(|items| items.join(","));
    let text = match (setting.shape, value) {
        (_, Json::Null) => return Ok(None),
        (Shape::Text | Shape::Duration | Shape::Anything, Json::String(text)) => Some(text.clone()),
        (Shape::Switch, Json::Bool(on)) => Some(on.to_string()),
        (Shape::Number, Json::Number(number)) => number.as_f64().map(|number| number.to_string()),
        (_, Json::Number(nanos)) if setting.field == "logging.flushFrequency" => {
            Some(format!("{nanos}ns"))
        }
        (Shape::List, Json::Array(items)) => {
            joined(items.iter().map(|item| item.as_str().map(Into::into)).collect())
        }
        (Shape::Switches, Json::Object(gates)) => joined(
            gates.iter().map(|(name, on)| Some(format!("{name}={}", on.as_bool()?))).collect(),
        ),
        (Shape::Anything, _) => Some(value.to_string()),
        _ => None,
    };
    let Some(text) = text else {
        bail!("{} cannot be {}: use {}", setting.field, shown(value), description(setting.shape));
    };
    let is_zero = match setting.shape {
        Shape::Number => text == "0",
        Shape::Duration => text.parse() == Ok(GoDuration::default()),
        _ => false,
    };
    Ok((!text.is_empty() && (!is_zero || setting.keeps_zero())).then_some(text))
}

fn description(shape: Shape) -> &'static str {
    match shape {
        Shape::Switch => "true or false, without quotes",
        Shape::Number => "a number, without quotes or leading zeros",
        Shape::Duration => "a duration with a unit, such as 30s",
        Shape::Text | Shape::Anything => "one text, in quotes if it looks like anything else",
        Shape::List => "a list of texts, such as [10.0.0.0/8]",
        Shape::Switches => "names with true or false, such as {SomeGate: true}",
    }
}
