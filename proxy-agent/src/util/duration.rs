//! Durations as Go writes them: `1h0m0s`, `1.5h`, `250ms`, `0`.

use std::{fmt, str::FromStr, time::Duration};

const SECOND: u128 = 1_000_000_000;
const UNITS: [(&str, u128); 8] = [
    ("ns", 1),
    ("us", 1_000),
    ("\u{b5}s", 1_000),
    ("\u{3bc}s", 1_000),
    ("ms", 1_000_000),
    ("s", SECOND),
    ("m", 60 * SECOND),
    ("h", 3600 * SECOND),
];

/// A duration that cannot be negative, since no setting may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GoDuration(pub Duration);

impl FromStr for GoDuration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let nanos = nanos(text.strip_prefix(['+', '-']).unwrap_or(text));
        match nanos.map(i64::try_from) {
            None => Err("use numbers with the units ns, us, ms, s, m or h, such as 30s or 1h30m"),
            Some(Err(_)) => Err("use at most 2562047h"),
            Some(Ok(1..)) if text.starts_with('-') => Err("use a duration that is not negative"),
            Some(Ok(nanos)) => Ok(Self(Duration::from_nanos(nanos.unsigned_abs()))),
        }
    }
}

fn nanos(mut text: &str) -> Option<u128> {
    if text == "0" {
        return Some(0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u128;
    loop {
        let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let (_, unit) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = &fraction[..fraction.len().min(15)];
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.pow(fraction.len() as u32);
        total = total.saturating_add(digits.saturating_mul(*unit) / scale);
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.0.as_nanos();
        let (hours, minutes) = (self.0.as_secs() / 3600, self.0.as_secs() / 60 % 60);
        if hours > 0 {
            write!(f, "{hours}h")?;
        }
        if hours > 0 || minutes > 0 {
            write!(f, "{minutes}m")?;
        }
        let (unit, size) = match nanos {
            1..1_000 => ("ns", 1e0),
            1_000..1_000_000 => ("\u{b5}s", 1e3),
            1_000_000..SECOND => ("ms", 1e6),
            _ => ("s", 1e9),
        };
        write!(f, "{}{unit}", (nanos % (60 * SECOND)) as f64 / size)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn durations_read_and_print_as_in_go() {
        for (text, printed) in [
            ("0", "0s"),
            ("-0s", "0s"),
            ("1.5h", "1h30m0s"),
            ("+90s", "1m30s"),
            (".5s", "500ms"),
            ("5.s", "5s"),
            ("1s1h", "1h0m1s"),
            ("1500ns", "1.5\u{b5}s"),
            ("61.000000001s", "1m1.000000001s"),
        ] {
            assert_eq!(text.parse::<GoDuration>().unwrap().to_string(), printed);
        }
        for text in ["", "30", "1d", "s", ".s", "1.2.3s", "1 s", "1S", "-1s", "1s5", "2562048h"] {
            assert!(text.parse::<GoDuration>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_printed_reads_back(nanos in 0..=i64::MAX as u64, shift in 0..63) {
            let duration = GoDuration(Duration::from_nanos(nanos >> shift));
            prop_assert_eq!(duration.to_string().parse(), Ok(duration));
        }

        #[test]
        fn any_text_is_refused_or_has_one_meaning(text in "[-+.0-9hmsnu\u{b5}]{0,60}") {
            if let Ok(duration) = text.parse::<GoDuration>() {
                prop_assert_eq!(duration.to_string().parse(), Ok(duration));
            }
        }
    }
}
