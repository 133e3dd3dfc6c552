//! Makes damaged inputs from sound ones.

use rand::{RngExt, rngs::Xoshiro256PlusPlus as Random};

/// The most bytes that one repetition adds.
const LONGEST_RUN: usize = 1 << 15;

const NUMBERS: &[&str] = &[
    "0",
    "-1",
    "9999",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e999999999",
    "0.0000000000000000000000000000000000000001",
];

/// Length fields, in little-endian and as a varint.
const LENGTHS: &[&[u8]] =
    &[&[0; 8], &[0xff; 8], &[0xff, 0xff, 0xff, 0x7f], &[0xff, 0x0f], b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f"];

/// What opens a level or an entry in JSON, INI, XML, PEM, age and Protocol Buffers, and characters of several bytes.
const TOKENS: &[&[u8]] = &[
    b"[",
    b"{\"a\":",
    b"{\"\":0},",
    b"\"",
    b"\\",
    b"\n",
    b"\r",
    b"\0",
    b" ",
    b"=",
    b"/",
    b"-",
    b",",
    b"*",
    b"[a]\n",
    b"<a>",
    b"-----BEGIN CERTIFICATE-----\n",
    b"-> a\n\n",
    b"\x7b",
    b"\x0a\x00",
    b"\xff\xfe",
    "\u{feff}".as_bytes(),
    "\u{df}".as_bytes(),
    "\u{2003}".as_bytes(),
    "\u{1f980}".as_bytes(),
];

pub fn input(samples: &[&[u8]], random: &mut Random) -> Vec<u8> {
    if random.random_ratio(1, 16) {
        return (0..random.random_range(0..300)).map(|_| random.random()).collect();
    }
    let mut input = pick(samples, random).to_vec();
    damage(&mut input, samples, random);
    while random.random_ratio(1, 3) {
        damage(&mut input, samples, random);
    }
    input
}

fn damage(input: &mut Vec<u8>, samples: &[&[u8]], random: &mut Random) {
    let at = random.random_range(0..=input.len());
    let up_to = |length: usize| at..input.len().min(at + length);
    let (range, new) = match random.random_range(0..10) {
        0 => (up_to(1), vec![input.get(at).unwrap_or(&0) ^ (1 << random.random_range(0..8))]),
        1 => (up_to(1), vec![random.random()]),
        2 => (at..input.len(), Vec::new()),
        3 => (up_to(random.random_range(1..40)), Vec::new()),
        4 => (up_to(random.random_range(0..40)), piece(pick(samples, random), random).to_vec()),
        5 => {
            let length = pick(LENGTHS, random);
            (up_to(length.len()), length.to_vec())
        }
        6 => {
            let start = at + input[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
            let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            (start..start + digits, pick(NUMBERS, random).into())
        }
        7 => (at..at, pick(TOKENS, random).to_vec()),
        8 => (at..at, run_of(pick(TOKENS, random), random)),
        _ => (at..at, run_of(piece(&input[at..], random), random)),
    };
    input.splice(range, new);
}

fn run_of(unit: &[u8], random: &mut Random) -> Vec<u8> {
    unit.repeat((LONGEST_RUN >> random.random_range(0..12)) / unit.len().max(1))
}

fn piece<'a>(bytes: &'a [u8], random: &mut Random) -> &'a [u8] {
    let start = random.random_range(0..=bytes.len());
    &bytes[start..bytes.len().min(start + random.random_range(1..80))]
}

fn pick<T: Copy>(choices: &[T], random: &mut Random) -> T {
    choices[random.random_range(0..choices.len())]
}
