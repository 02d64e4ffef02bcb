//! Makes text from outside safe for logs and terminals.

use std::fmt;

/// Prints its text cut short and with its control characters escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut characters = self.0.chars();
        for character in characters.by_ref().take(1000) {
            match character {
                '"' | '\'' | '\\' => character.fmt(f)?,
                _ => character.escape_debug().fmt(f)?,
            }
        }
        characters.next().map_or(Ok(()), |_| f.write_str("…"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_drive_a_terminal() {
        assert_eq!(Printable("\"é\"\n\u{1b}[2J").to_string(), r#""é"\n\u{1b}[2J"#);
    }
}
