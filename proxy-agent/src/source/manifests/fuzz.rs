use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use super::file;
use crate::{model::fixtures, util::fuzz};

#[test]
fn no_manifest_causes_a_panic_or_a_hang() {
    let objects = fixtures::objects();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let yaml = |value| serde_saphyr::to_string(value).unwrap();
    let documents = objects.each_ref().map(yaml).join("---\n");
    let examples = [documents, yaml(&list), format!("{list:#}"), objects[0].to_string()];
    let manifest = NamedTempFile::new().unwrap();
    fuzz::run(&examples, move |input| {
        fs::write(&manifest, input).unwrap();
        let error = file::read(manifest.path(), "here").map_or_else(Some, |content| content.error);
        let message = error.as_ref().map(ToString::to_string).unwrap_or_default();
        assert!(!message.contains(char::is_control), "{message:?} is not one line of text");
        error.is_none()
    });
}
