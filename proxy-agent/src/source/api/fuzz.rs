use std::iter;

use serde_json::{json, value::RawValue};

use super::split::Splitter;
use crate::{
    model::fixtures,
    model::{Kind, decode::decode},
    util::fuzz,
};

#[test]
fn no_response_causes_a_panic_or_a_hang() {
    let list =
        |object| json!({"metadata": {"resourceVersion": "1"}, "items": [object]}).to_string();
    fuzz::run(&fixtures::objects().map(list), |input| {
        let split = |size| {
            let (mut splitter, mut items) = (Splitter::list(), Vec::new());
            for mut chunk in input.chunks(size) {
                items.extend(iter::from_fn(|| splitter.next(&mut chunk)));
            }
            items
        };
        let items = split(usize::MAX);
        assert_eq!(items, split(7), "the items depend on where chunks end");
        let objects =
            items.iter().filter_map(|item| serde_json::from_slice::<&RawValue>(item).ok());
        let decoded = objects.flat_map(|json| Kind::ALL.map(|kind| decode(kind, json)));
        decoded.filter(|decoded| decoded.object.is_ok()).count() > 0
    });
}
