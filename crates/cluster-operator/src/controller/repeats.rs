//! Slows down reconciles that make the same writes again and again, as they do when a webhook undoes them.

use std::time::Duration;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Repeats {
    last: Vec<String>,
    count: u32,
}

impl Repeats {
    pub fn pause_after(&mut self, written: Vec<String>) -> Duration {
        self.count = if written == self.last && !written.is_empty() { self.count.saturating_add(1) } else { 0 };
        self.last = written;
        SHORTEST_PAUSE.saturating_mul(2u32.saturating_pow(self.count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_until_a_reconcile_writes_something_else() {
        let mut repeats = Repeats::default();
        let pauses = ["a", "a", "a", "b"].map(|write| repeats.pause_after(vec![write.to_owned()]).as_millis());
        assert_eq!(pauses, [20, 40, 80, 20]);
    }
}
