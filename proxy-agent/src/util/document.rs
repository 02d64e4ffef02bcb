//! YAML and JSON files as people save them: in UTF-8 or UTF-16, with or without a byte order
//! mark, and with any line endings.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use serde::de::DeserializeOwned;

use super::printable::Printable;

/// How deep YAML may nest. The JSON parser has its own limit, of 128.
const MAX_DEPTH: usize = 64;

/// The text of a file.
pub struct Document {
    path: PathBuf,
    text: String,
}

/// What is wrong with a file. It prints as one line: `path:line: cause`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    path: PathBuf,
    line: Option<usize>,
    cause: String,
    kind: ErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ErrorKind {
    Io,
    DuplicateKey,
    Other,
}

impl Document {
    /// Reads a file of at most `max_mib` MiB.
    pub fn read(path: &Path, max_mib: u64) -> Result<Self, Error> {
        let failed = |cause| Error::io(path, cause);
        let limit = max_mib << 20;
        let file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        let mut bytes = Vec::new();
        if size <= limit {
            bytes.reserve_exact(size as usize);
            // A pipe or a device does not know its size.
            file.take(limit + 1).read_to_end(&mut bytes).map_err(failed)?;
        }
        if size.max(bytes.len() as u64) > limit {
            return Err(Error::new(path, None, format!("larger than the limit of {max_mib} MiB")));
        }
        Self::decode(path, bytes)
    }

    fn decode(path: &Path, bytes: Vec<u8>) -> Result<Self, Error> {
        // YAML's rule for a file without a byte order mark: its first character is ASCII.
        let unmarked = match bytes[..] {
            [1..=255, 0, ..] => UTF_16LE,
            [0, 1..=255, ..] => UTF_16BE,
            _ => UTF_8,
        };
        let (text, _, is_malformed) = unmarked.decode(&bytes);
        let fault = is_malformed.then(|| text.find(char::REPLACEMENT_CHARACTER)).flatten();
        if let Some(at) = fault.or_else(|| text.find('\0')) {
            let cause = "not UTF-8 or UTF-16 text: save the file as UTF-8";
            return Err(Error::new(path, Some(text[..at].split('\n').count()), cause));
        }
        // Files joined with `cat` have byte order marks in the middle too.
        Ok(Self { path: path.into(), text: text.replace('\u{feff}', "") })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Every YAML document or JSON value in the file, but for the empty ones.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        if !self.text.trim_start().starts_with(['{', '[', '/']) {
            return self.parse_yaml();
        }
        let json = match serde_json::Deserializer::from_str(&self.text).into_iter().collect() {
            Ok(values) => return Ok(values),
            Err(error) => error,
        };
        let line = Some(json.line());
        // YAML would take such a comment for a part of the next key, and so lose that field.
        if self.stopped_at_comment(&json) {
            let cause = "JSON has no comments: remove it, or write YAML, where they start with #";
            return Err(self.error(line, cause));
        }
        // YAML can begin like JSON. The parser that got further knows what the author meant.
        self.parse_yaml()
            .map_err(|yaml| if yaml.line > line { yaml } else { self.error(line, json) })
    }

    fn stopped_at_comment(&self, error: &serde_json::Error) -> bool {
        let rest = || {
            let line = self.text.split('\n').nth(error.line().checked_sub(1)?)?;
            line.get(error.column().checked_sub(1)?..)
        };
        rest().is_some_and(|rest| rest.starts_with("//") || rest.starts_with("/*"))
    }

    fn parse_yaml<T: DeserializeOwned>(&self) -> Result<Vec<T>, Error> {
        let options = serde_saphyr::options! {
            // The file's size bounds all of these. What aliases expand to has its own limits.
            budget: serde_saphyr::budget! {
                max_depth: MAX_DEPTH,
                max_documents: usize::MAX,
                max_events: usize::MAX,
                max_nodes: usize::MAX,
                max_total_scalar_bytes: self.text.len().saturating_add(64 << 20),
                max_total_comment_bytes: usize::MAX,
                enforce_alias_anchor_ratio: false,
            },
            emit_comments: false,
            // Versions of YAML disagree on whether 010 is eight or ten.
            leading_zero_numbers_as_strings: true,
            non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
            with_snippet: false,
        };
        serde_saphyr::from_str_multiple_with_options(&self.text, options).map_err(|error| {
            let line = error.location().map(|location| location.line() as usize);
            let kind = match error {
                serde_saphyr::Error::DuplicateMappingKey { .. } => ErrorKind::DuplicateKey,
                _ => ErrorKind::Other,
            };
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Error { kind, ..self.error(line, cause) }
        })
    }

    pub fn error(&self, line: Option<usize>, cause: impl fmt::Display) -> Error {
        Error::new(&self.path, line, cause)
    }
}

impl Error {
    pub fn new(path: &Path, line: Option<usize>, cause: impl fmt::Display) -> Self {
        Self { path: path.into(), line, cause: cause.to_string(), kind: ErrorKind::Other }
    }

    pub fn io(path: &Path, cause: io::Error) -> Self {
        Self { kind: ErrorKind::Io, ..Self::new(path, None, format!("cannot be read: {cause}")) }
    }

    /// Whether the fault is in reading the file, not in its content.
    pub fn is_io(&self) -> bool {
        self.kind == ErrorKind::Io
    }

    pub fn is_duplicate_key(&self) -> bool {
        self.kind == ErrorKind::DuplicateKey
    }

    /// The line and the cause, for a place that already names the file.
    pub fn detail(&self) -> String {
        let line = self.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        format!("{line}{}", Printable(&self.cause))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        Printable(&format!("{}{line}: {}", self.path.display(), self.cause)).fmt(f)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(bytes: impl Into<Vec<u8>>) -> Result<Vec<Value>, String> {
        let document = Document::decode(Path::new("f"), bytes.into());
        document.and_then(|document| document.parse()).map_err(|error| error.to_string())
    }

    fn wide(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn every_way_to_save_a_file_reads_the_same() {
        for text in [
            "a: é\n---\nb: 2\n",
            "\u{feff}# note\r\n---\r\na: é\r\n---\r\n---\r\nb: 2 # note\r\n...\r\n",
            "\u{feff}a: é\n\u{feff}---\nb: 2",
            "a: é\r---\rb: 2\r",
            "\u{feff}{\r\n\t\"a\": \"é\"\r\n}\r\n{\"b\": 2}",
            "{a: é}\n---\n{\"b\": 2}",
        ] {
            for bytes in [text.into(), wide(text, u16::to_le_bytes), wide(text, u16::to_be_bytes)] {
                assert_eq!(parse(bytes), Ok(vec![json!({"a": "é"}), json!({"b": 2})]), "{text:?}");
            }
        }
        assert_eq!(parse("# nothing\n"), Ok(vec![]));
    }

    #[test]
    fn errors_name_the_file_and_the_line() {
        for (bytes, start) in [
            (&b"a: 1\nb: caf\xe9\n"[..], "f:2: not UTF-8"),
            (b"a: 1\n\0\0\0", "f:2: not UTF-8"),
            (b"\xff\xfea\0\n\0\0\xd8b\0", "f:2: not UTF-8"),
            (b"\0a\0\n\0", "f:2: not UTF-8"),
            (b"a: 1\n---\nb: 1\n c: 2\n", "f:4: "),
            (b"a: 1\na: 2\n", "f:2: duplicate"),
            (b"{}\n{}\n{\"a\" 1}", "f:3: expected `:`"),
        ] {
            let error = parse(bytes).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn a_comment_in_json_is_named_and_is_never_read_as_a_key() {
        for (text, line) in [
            ("// note\n{\"a\": 1}", 1),
            ("{\n  // note\n  \"a\": 1\n}", 2),
            ("{\r\n  \"é\": 1, /* note */\r\n  \"b\": 2\r\n}", 2),
            ("{\n  \"a\": 1 // note\n}", 2),
            ("{\"a\": [1,\n/* 2 */]}", 2),
            ("{}\n{}\n// note", 3),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(&format!("f:{line}: JSON has no comments")), "{error}");
        }
        for text in ["{\"a\": \"http://b\"}", "{\"a\": http://b} # note"] {
            assert_eq!(parse(text), Ok(vec![json!({"a": "http://b"})]));
        }
    }

    #[test]
    fn nesting_and_aliases_are_limited() {
        let nested = |depth| format!("{}x", "- ".repeat(depth));
        assert!(parse(nested(MAX_DEPTH)).is_ok());
        assert!(parse(nested(MAX_DEPTH + 1)).is_err());
        assert!(parse("[".repeat(100_000)).is_err());
        let levels = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
        assert!(parse(format!("a0: &a0 x\n{}", levels.collect::<String>())).is_err());
    }

    #[test]
    fn size_is_limited() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, " ".repeat(1 << 20)).unwrap();
        assert!(Document::read(file.path(), 1).is_ok());
        file.as_file().set_len((1 << 20) + 1).unwrap();
        let error = Document::read(file.path(), 1).err().unwrap().to_string();
        assert!(error.ends_with("larger than the limit of 1 MiB"), "{error}");
    }
}
