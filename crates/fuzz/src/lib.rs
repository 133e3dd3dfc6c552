//! Seeded property tests for the readers of outside data: no panic, and no more memory than the input justifies.
//!
//! Only for tests, since it replaces the global allocator with one that counts. That sees the calling thread's Rust
//! allocations, and not those of C libraries.

mod mutate;

use std::{
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

const QUICK_CASES: u64 = 300;

/// The most bytes that a reader may hold at once.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub fixed: u64,
    pub per_input_byte: u64,
}

impl Allowance {
    /// Enough for a few copies of the input, or for a growing vector with one word per input byte.
    pub const USUAL: Self = Self { fixed: 16 << 10, per_input_byte: 32 };

    pub const fn plus(self, fixed: u64) -> Self {
        Self { fixed: self.fixed + fixed, ..self }
    }
}

/// Gives `read` damaged forms of `samples`, and arbitrary bytes. `read` returns whether it accepted its input.
///
/// `FUZZ_CASES` sets the number of inputs. Each is made from its own number, so a larger run begins with the same ones.
///
/// # Panics
///
/// If `read` refuses a sample, panics, or exceeds `allowance`.
pub fn fuzz(samples: &[impl AsRef<[u8]>], allowance: Allowance, read: impl Fn(&[u8]) -> bool) {
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    // This also runs the reader's one-time setup, so that its memory is not counted below.
    for sample in &samples {
        assert!(read(sample), "a sample is refused: {}", sample.escape_ascii());
    }
    let cases = env::var("FUZZ_CASES").map_or(QUICK_CASES, |text| text.parse().expect("FUZZ_CASES must be a number"));
    let (mut accepted, mut most) = (0, 0);
    for case in 0..cases {
        let input = mutate::input(&samples, &mut Xoshiro256PlusPlus::seed_from_u64(case));
        let shown =
            || format!("case {case}, of {} bytes: {}", input.len(), input[..input.len().min(2000)].escape_ascii());
        let (outcome, held) = peak(|| catch_unwind(AssertUnwindSafe(|| read(&input))));
        assert!(outcome.is_ok(), "the reader panicked on {}", shown());
        let allowed = allowance.fixed + allowance.per_input_byte * input.len() as u64;
        assert!(held <= allowed, "the reader held {held} bytes, above the {allowed} allowed, on {}", shown());
        (accepted, most) = (accepted + u64::from(outcome.is_ok_and(|accepted| accepted)), most.max(held));
    }
    let test = thread::current();
    println!("{}: {cases} cases, {accepted} accepted, at most {most} bytes held", test.name().unwrap_or_default());
}

/// As [`fuzz`], for a reader of text.
pub fn fuzz_text(samples: &[impl AsRef<[u8]>], allowance: Allowance, read: impl Fn(&str) -> bool) {
    fuzz(samples, allowance, |input| read(&String::from_utf8_lossy(input)));
}

/// The result of `work`, and the most bytes that it held at once.
pub fn peak<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let mut result = None;
    let held = allocation_counter::measure(|| result = Some(work())).bytes_max;
    (result.expect("the work has run"), held)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const FRAME: [&[u8]; 1] = [b"\x03\0\0abc"];

    fn length(frame: &[u8]) -> Option<usize> {
        frame.first_chunk().map(|&[low, middle, high]| u32::from_le_bytes([low, middle, high, 0]) as usize)
    }

    #[test]
    #[should_panic(expected = "the reader panicked")]
    fn a_reader_that_slices_by_a_length_field_is_caught() {
        fuzz(&FRAME, Allowance::USUAL, |frame| length(frame).is_some_and(|length| frame[3..3 + length].is_ascii()));
    }

    #[test]
    #[should_panic(expected = "the reader held")]
    fn a_reader_that_allocates_by_a_length_field_is_caught() {
        fuzz(&FRAME, Allowance::USUAL, |frame| {
            length(frame).is_some_and(|length| !black_box(vec![0u8; length]).is_empty())
        });
    }
}
