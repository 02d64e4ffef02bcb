//! The messages of failed tests, to repeat after all other output.

use std::fmt;

#[derive(Default)]
pub struct Panics {
    lines: Vec<String>,
    /// How many more lines belong to the latest message.
    remaining: usize,
}

impl Panics {
    /// Takes the next line of a test harness's output.
    pub fn note(&mut self, line: &str) {
        const LINES_OF_A_MESSAGE: usize = 6;
        if line.starts_with("thread '") && line.contains(" panicked at ") {
            self.remaining = LINES_OF_A_MESSAGE;
        }
        if line.is_empty() || line.starts_with("note: ") {
            self.remaining = 0;
        }
        if let Some(remaining) = self.remaining.checked_sub(1) {
            self.lines.push(line.into());
            self.remaining = remaining;
        }
    }
}

impl fmt::Display for Panics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.lines.iter().try_for_each(|line| write!(f, "\n{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_messages_are_kept() {
        let message = "thread 'a' (7) panicked at a.rs:1:1:\nleft: 1\nright: 2";
        let mut panics = Panics::default();
        format!("test a ... FAILED\n{message}\n\nthe log").lines().for_each(|it| panics.note(it));
        assert_eq!(panics.to_string(), format!("\n{message}"));
    }
}
