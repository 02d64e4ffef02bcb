//! Tables in kubectl's manner, and JSON.

use std::{
    fmt::Display,
    io::{self, Write},
};

use jiff::Timestamp;
use serde::Serialize;

pub const NONE: &str = "<none>";
const GAP: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
}

#[derive(Debug, Default, clap::Args)]
pub struct Output {
    /// Output format
    #[arg(short = 'o', long = "output", value_enum, default_value = "table")]
    format: Format,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    /// Prints `value` as JSON, or lets `text` print it for people.
    pub fn print<W: Write>(
        &self,
        out: &mut W,
        value: &impl Serialize,
        text: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.is_json() {
            return text(out);
        }
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    }

    /// Prints a list, as a table with a row for each item.
    pub fn list<T: Serialize, const N: usize>(
        &self,
        out: &mut impl Write,
        items: &[T],
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> io::Result<()> {
        #[derive(Serialize)]
        struct List<'a, T> {
            items: &'a [T],
        }
        self.print(out, &List { items }, |out| match items {
            [] => writeln!(io::stderr(), "Nothing found."),
            _ => table(out, headings, items.iter().map(row)),
        })
    }
}

pub fn table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    aligned(out, [headings.map(String::from)].into_iter().chain(rows))
}

pub fn aligned<const N: usize>(
    out: &mut impl Write,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| line(out, row, widths))
}

/// One row of a table. Control characters in it cannot reach the terminal.
pub fn line<const N: usize>(
    out: &mut impl Write,
    cells: &[String; N],
    widths: [usize; N],
) -> io::Result<()> {
    let padded = cells
        .iter()
        .zip(widths)
        .map(|(cell, width)| harmless(cell) + &" ".repeat(width.saturating_sub(cell.len()) + GAP));
    writeln!(out, "{}", padded.collect::<String>().trim_end())
}

pub fn harmless(text: &str) -> String {
    text.replace(char::is_control, "?")
}

pub fn or_none(value: Option<impl Display>) -> String {
    value.map_or(NONE.into(), |value| value.to_string())
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { NONE.into() } else { items.join(",") }
}

/// Zero if the clock has been set back since.
pub fn seconds_since(at: Timestamp, now: Timestamp) -> u64 {
    now.duration_since(at).as_secs().try_into().unwrap_or(0)
}

pub fn milliseconds(microseconds: u64) -> String {
    format!("{:.2}ms", microseconds as f64 / 1e3)
}

/// A duration in the largest unit of which it has two.
pub fn age(seconds: u64) -> String {
    let units = [(86400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_escape_sequences_are_defused() {
        let (mut out, rows) = (Vec::new(), [["longer", "1"], ["\x1b[2J\n", ""]]);
        table(&mut out, ["NAME", "N"], rows.map(|row| row.map(String::from))).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "NAME     N\nlonger   1\n?[2J?\n");
    }

    #[test]
    fn ages_are_short() {
        assert_eq!([0, 119, 120, 7200, 200_000].map(age), ["0s", "119s", "2m", "2h", "2d"]);
    }
}
