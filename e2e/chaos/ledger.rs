//! The faults that were injected, and when.

use std::{cell::RefCell, collections::BTreeMap};

use jiff::Timestamp;

/// What a fault does to a cluster's clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    MayPause,
    /// Its target answers, but reaches no peer.
    CutsOff,
    StopsDns,
}

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub target: String,
    /// `None` for a fault of what all clusters share.
    pub cluster: Option<String>,
    pub effect: Effect,
    pub from: Timestamp,
    pub until: Timestamp,
}

#[derive(Default)]
pub struct Ledger(RefCell<Vec<Entry>>);

impl Ledger {
    pub fn add(&self, entry: Entry) {
        let (Entry { name, target, .. }, seconds) = (&entry, entry.until.duration_since(entry.from).as_secs());
        say(&format!(
            "{name} {target}{}",
            if seconds > 1 { format!(", for the last {seconds} s") } else { String::new() }
        ));
        self.0.borrow_mut().push(entry);
    }

    pub fn total(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn bearing_on(&self, cluster: &str) -> Vec<Entry> {
        let bears =
            |entry: &&Entry| entry.effect != Effect::None && entry.cluster.as_ref().is_none_or(|name| name == cluster);
        self.0.borrow().iter().filter(bears).cloned().collect()
    }

    pub fn summary(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        self.0.borrow().iter().for_each(|entry| *counts.entry(entry.name.clone()).or_default() += 1);
        let kinds: Vec<_> = counts.iter().map(|(fault, count)| format!("{fault} {count}")).collect();
        format!("{} faults of {} kinds: {}", self.total(), kinds.len(), kinds.join(", "))
    }
}

pub fn say(line: &str) {
    println!("{}  {line}", Timestamp::now().strftime("%T"));
}
