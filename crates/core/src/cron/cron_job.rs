//! Puts an expression as a Kubernetes CronJob reads it, with robfig/cron 3.0.1, into terms that croner reads alike.

use std::{collections::BTreeSet, ops::RangeInclusive};

struct Field {
    values: RangeInclusive<usize>,
    /// Of the values, from the first.
    names: &'static [&'static str],
}

const FIELDS: [Field; 5] = [
    Field { values: 0..=59, names: &[] },
    Field { values: 0..=23, names: &[] },
    Field { values: 1..=31, names: &[] },
    Field {
        values: 1..=12,
        names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
    },
    Field { values: 0..=6, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] },
];

/// A field that a CronJob would refuse is left as it is, since croner also knows `L`, `W`, `#` and Sunday as 7.
pub(super) fn translate(expression: &str) -> String {
    let words: Vec<_> = expression.split_whitespace().collect();
    match words[..] {
        ["@midnight"] => "@daily".to_owned(),
        [_, _, _, _, _] => {
            let fields = FIELDS.iter().zip(words).map(|(field, word)| field.spell_out(word).unwrap_or(word.to_owned()));
            fields.collect::<Vec<_>>().join(" ")
        }
        _ => expression.to_owned(),
    }
}

impl Field {
    fn spell_out(&self, list: &str) -> Option<String> {
        let (mut values, mut has_star) = (BTreeSet::new(), false);
        for term in list.split(',').filter(|term| !term.is_empty()) {
            let (range, step) = match term.split_once('/') {
                Some((range, step)) => (range, Some(step.parse().ok().filter(|step| *step > 0)?)),
                None => (term, None),
            };
            let (low, high) = range.split_once('-').map_or((range, None), |(low, high)| (low, Some(high)));
            let range = match (low, high, step) {
                ("*" | "?", ..) => {
                    has_star |= step.is_none_or(|step| step == 1);
                    self.values.clone()
                }
                (_, Some(high), _) => self.value(low)?..=self.value(high)?,
                (_, None, Some(_)) => self.value(low)?..=*self.values.end(),
                (_, None, None) => self.value(low)?..=self.value(low)?,
            };
            if range.is_empty() {
                return None;
            }
            values.extend(range.step_by(step.unwrap_or(1)));
        }
        // A star among the days of the month or of the week leaves the choice to the other field.
        let spelt = if has_star { vec!["*".to_owned()] } else { values.iter().map(usize::to_string).collect() };
        (!spelt.is_empty()).then(|| spelt.join(","))
    }

    fn value(&self, word: &str) -> Option<usize> {
        let named = self.names.iter().position(|name| name.eq_ignore_ascii_case(word));
        let value = named.map(|index| self.values.start() + index).or_else(|| word.parse().ok());
        value.filter(|value| self.values.contains(value))
    }
}
