//! A seeded mutation fuzzer for the parsers of text.
//!
//! `FUZZ_SECONDS` runs it for a time instead of a count, and `FUZZ_SEED` varies it.

use std::{
    env,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

const ROUNDS: u32 = 500;
/// A parser that takes this long over a few kilobytes hangs, however loaded the machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Syntax, and values at the edge of what fields take, separated by `|`.
const TOKENS: &str = "{|}|[|]|,|: |\"|'|\\|\n|\r|\t|  |- |? |#|\n---\n|\n...\n|&a |*a|<<: *a|!!binary |\
    >-\n|\u{feff}|\u{1b}[2J|\u{b5}|\u{1f600}|\\u0000|\\ud800|null|true|\"\"|[]|{}|0|-1|010|0x1f|\
    65535|65536|2147483648|18446744073709551616|1e999|.nan|-0.5|None|::|::ffff:1.2.3.4|0.0.0.0/0|\
    1.2.3.4/33|[::]:0|fe80::1%eth0|9223372036854775807ns|2562047h47m17s|.0000000000000000000001h|\
    -1s|9999-12-31T23:59:60Z|items|List";

/// Feeds `parse` the examples, and then mutations of them. `parse` returns whether it accepts an input.
pub fn run(examples: &[String], mut parse: impl FnMut(&[u8]) -> bool + Send + 'static) {
    let (inputs, queue) = mpsc::channel::<Vec<u8>>();
    let (report, results) = mpsc::channel();
    thread::spawn(move || queue.iter().try_for_each(|input| report.send(parse(&input))));
    let accepts = |input: &[u8]| {
        inputs.send(input.to_vec()).unwrap();
        let result = results.recv_timeout(PATIENCE);
        result.unwrap_or_else(|_| panic!("a panic or a hang on b\"{}\"", input.escape_ascii()))
    };
    for example in examples {
        assert!(accepts(example.as_bytes()), "this example is refused:\n{example}");
    }

    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let mut rng = Rng::with_seed(setting("FUZZ_SEED").unwrap_or(1));
    let end = setting("FUZZ_SECONDS").map(|time| Instant::now() + Duration::from_secs(time));
    let tokens: Vec<_> = TOKENS.split('|').map(str::as_bytes).collect();
    let (mut tried, mut accepted) = (0, 0);
    while end.map_or(tried < ROUNDS, |end| Instant::now() < end) {
        let mut input = rng.choice(examples).unwrap().clone().into_bytes();
        for _ in 0..1 << rng.u8(..3) {
            let donor = rng.choice(examples).unwrap().as_bytes();
            mutate(&mut rng, &mut input, donor, &tokens);
        }
        tried += 1;
        accepted += u32::from(accepts(&input));
    }
    println!("{accepted} of {tried} inputs were accepted");
    assert!(0 < accepted && accepted < tried, "the mutations reach only one outcome");
}

fn mutate(rng: &mut Rng, input: &mut Vec<u8>, donor: &[u8], tokens: &[&[u8]]) {
    let is_gap = |byte: &u8| b" \n\",[]{}".contains(byte);
    let at = rng.usize(..=input.len());
    let start = input[..at].iter().rposition(is_gap).map_or(0, |gap| gap + 1);
    let end = input[at..].iter().position(is_gap).map_or(input.len(), |gap| at + gap);
    let token = *rng.choice(tokens).unwrap();
    let piece = &donor[rng.usize(..donor.len())..];
    // Most mutations replace a word, which keeps the syntax and so reaches the fields.
    let (range, new) = match rng.u8(..12) {
        0..4 => (start..end, token.to_vec()),
        4..6 => (
            start..end,
            piece.split(is_gap).filter(|it| !it.is_empty()).nth(1).unwrap_or(token).to_vec(),
        ),
        6 => (at..at, token.to_vec()),
        7 => (at..at, token.repeat(rng.usize(..300))),
        8 => (at..at, piece[..piece.len().min(rng.usize(..80))].to_vec()),
        9 => (at..input.len().min(at + 1), vec![rng.u8(..)]),
        10 => (at..input.len().min(at + rng.usize(..40)), Vec::new()),
        _ => (at..input.len(), Vec::new()),
    };
    input.splice(range, new);
}
