//! Cuts a JSON response into objects as it arrives, so that it is never held whole.

use std::mem;

/// Far above the largest object that an API server stores.
pub const MAX_OBJECT_BYTES: usize = 64 << 20;

/// Yields the objects at one depth, and keeps the text around them.
#[derive(Default)]
pub struct Splitter {
    /// How many brackets enclose the wanted objects.
    outer_depth: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The wanted object that is under way, if any.
    object: Vec<u8>,
    outer: Vec<u8>,
}

impl Splitter {
    /// For a sequence of objects.
    pub fn watch() -> Self {
        Self::default()
    }

    /// For `{"items": [...]}`.
    pub fn list() -> Self {
        Self { outer_depth: 2, ..Self::default() }
    }

    /// Consumes `input` up to the end of the next object, and returns that.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Vec<u8>> {
        while self.object.is_empty() {
            let &byte = input.split_off_first()?;
            let in_array = self.outer.last().is_none_or(|&last| last == b'[');
            let between_objects = self.depth == self.outer_depth && in_array && !self.in_string;
            self.step(byte);
            match byte {
                b'{' if between_objects => self.object.push(byte),
                b',' | b' ' | b'\t' | b'\r' | b'\n' if between_objects => {}
                _ => self.outer.push(byte),
            }
        }
        let last = input.iter().position(|&byte| {
            self.step(byte);
            self.depth == self.outer_depth
        });
        let (taken, rest) = input.split_at(last.map_or(input.len(), |last| last + 1));
        self.object.extend_from_slice(taken);
        *input = rest;
        last.map(|_| mem::take(&mut self.object))
    }

    fn step(&mut self, byte: u8) {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    pub fn buffered(&self) -> usize {
        self.object.len() + self.outer.len()
    }

    /// The text so far, without the objects.
    pub fn outer(&self) -> &[u8] {
        &self.outer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_splits_the_same_wherever_its_chunks_end() {
        let items = [r#"{"a":"}\"]\\","b":[{},{"c":"é"}]}"#, "{}"];
        let head = r#"{"metadata":{"x":"{,","y":1},"items":["#;
        let list = format!("{head}{}]}}", items.join(",\n"));
        for size in 1..=list.len() {
            let (mut splitter, mut found) = (Splitter::list(), Vec::new());
            for mut chunk in list.as_bytes().chunks(size) {
                found.extend(std::iter::from_fn(|| splitter.next(&mut chunk)));
            }
            assert_eq!(found, items.map(str::as_bytes), "chunks of {size}");
            assert_eq!(splitter.outer(), format!("{head}]}}").as_bytes());
        }
    }
}
