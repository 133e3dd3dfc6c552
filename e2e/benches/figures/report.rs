//! Measurements, and the Markdown table that shows them.

use std::fmt;

/// Repeated measurements of one thing.
#[derive(Clone)]
pub struct Samples {
    what: &'static str,
    unit: &'static str,
    values: Vec<f64>,
}

impl Samples {
    pub fn new(what: &'static str, unit: &'static str) -> Self {
        Self { what, unit, values: Vec::new() }
    }

    /// A setting, or something that is measured once.
    pub fn fixed(what: &'static str, unit: &'static str, value: f64) -> Self {
        Self { what, unit, values: vec![value] }
    }

    pub fn add(&mut self, value: f64) {
        self.values.push(value);
        self.values.sort_by(f64::total_cmp);
    }

    fn median(&self) -> f64 {
        let count = self.values.len();
        self.values[(count - 1) / 2].midpoint(self.values[count / 2])
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.values.iter().all(|value| value.fract() == 0.0) { 0 } else { 2 };
        write!(f, "{:.digits$} {}", self.median(), self.unit)?;
        match self.values[..] {
            [least, .., most] => write!(f, " ({least:.digits$} to {most:.digits$})"),
            _ => Ok(()),
        }
    }
}

/// The target for a measurement's median.
pub enum Target {
    /// At most this many times the baseline's median.
    Ratio(f64),
    AtMost(f64),
    /// It is only reported.
    None,
}

/// Prints each row at once, so that a run that is cut short loses nothing.
pub struct Report {
    pub repeats: usize,
}

impl Report {
    pub fn begin(repeats: usize) -> Self {
        println!("| Figure | Measured | Baseline | Ratio | At most | Met |\n|---|---|---|---|---|---|");
        Self { repeats }
    }

    pub fn add(&mut self, measured: &Samples, baseline: &Samples, target: Target) {
        let (value, ratio) = (measured.median(), measured.median() / baseline.median());
        let verdict = |is_met| if is_met { "yes" } else { "no" };
        let (target, verdict) = match target {
            Target::Ratio(most) => (format!("{most} ×"), verdict(ratio <= most)),
            Target::AtMost(most) => (Samples::fixed("", measured.unit, most).to_string(), verdict(value <= most)),
            Target::None => ("none".to_owned(), ""),
        };
        let (what, against) = (measured.what, baseline.what);
        println!("| {what} | {measured} | {against}: {baseline} | {ratio:.2} × | {target} | {verdict} |");
    }
}
