//! A list of the pins that the attached programs carry, for where the pins do not last.
//!
//! Every release must be able to read it, so it never changes.

use crate::layout;

layout! {
    /// Padded with zeros.
    pub struct PinText [64] {
        pub bytes: [[u8; 32]; 2],
    }
}

layout! {
    pub struct Pinned [68] {
        /// Zero for a note.
        pub map_id: u32,
        pub note: PinText,
    }
}
