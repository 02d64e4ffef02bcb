//! Finds the line of a field. Only a file with faults pays for this second pass.

use serde_saphyr::granit_parser::{Event, Parser};

#[derive(Clone)]
pub struct Place {
    /// Empty documents do not count.
    pub document: usize,
    /// A path such as `items[2].spec.clusterIP`, or empty for the whole document.
    pub field: String,
}

impl Place {
    pub fn join(&self, field: &str) -> Self {
        let dot = if self.field.is_empty() || field.starts_with('[') { "" } else { "." };
        Self { document: self.document, field: format!("{}{dot}{field}", self.field) }
    }

    fn contains(&self, other: &Self) -> bool {
        let inside = |rest: &str| rest.is_empty() || rest.starts_with(['.', '[']);
        self.document == other.document
            && (self.field.is_empty() || other.field.strip_prefix(&self.field).is_some_and(inside))
    }
}

/// What the next node in a collection is.
enum Next {
    Item(usize),
    Key,
    Value(Place),
}

/// The line of each place, or of the nearest field around it that is there.
pub fn find(text: &str, places: &[Place]) -> Vec<Option<usize>> {
    let mut lines = vec![None; places.len()];
    let Some(last) = places.iter().map(|place| place.document).max() else { return lines };
    let mut open: Vec<(Place, Next)> = Vec::new();
    let mut documents = 0..;
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let (scalar, inner) = match &event {
            Event::Scalar(text, ..) => (&**text, None),
            Event::Alias(_) => ("", None),
            Event::SequenceStart(..) => ("", Some(Next::Item(0))),
            Event::MappingStart(..) => ("", Some(Next::Key)),
            Event::SequenceEnd | Event::MappingEnd => {
                open.pop();
                continue;
            }
            _ => continue,
        };
        let (place, is_value) = match open.last_mut() {
            None if inner.is_none() && matches!(scalar, "" | "~" | "null") => continue,
            None => match documents.next() {
                Some(document) if document <= last => {
                    (Place { document, field: String::new() }, false)
                }
                _ => break,
            },
            Some((parent, next)) => match std::mem::replace(next, Next::Key) {
                Next::Item(index) => {
                    *next = Next::Item(index + 1);
                    (parent.join(&format!("[{index}]")), false)
                }
                Next::Key => {
                    *next = Next::Value(parent.join(scalar));
                    (parent.join(scalar), false)
                }
                Next::Value(place) => (place, true),
            },
        };
        for (wanted, line) in places.iter().zip(&mut lines) {
            if !is_value && place.contains(wanted) {
                *line = Some(span.start.line());
            }
        }
        open.extend(inner.map(|next| (place, next)));
    }
    lines
}
