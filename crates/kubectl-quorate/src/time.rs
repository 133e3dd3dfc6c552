//! Times as people type and read them.

use std::time::Duration;

use jiff::{
    Span, Timestamp, Zoned, civil,
    tz::{AmbiguousOffset, TimeZone},
};
use quorate_core::{api::parse_duration, schedule::whole_second};

/// As good as no limit, and still far from overflowing a clock.
const FOREVER: Duration = Duration::from_hours(24 * 365);
const FORMS: &str =
    "give a time such as \"2026-03-01 14:05\", 14:05 or 2026-03-01T13:05:00Z, or how long ago, such as \"10m ago\"";

/// For clap.
pub fn parse(text: &str) -> Result<Timestamp, String> {
    let zone = match (TimeZone::try_system(), std::env::var("TZ")) {
        (Ok(zone), _) => zone,
        (Err(_), Ok(name)) => return text.parse().map_err(|_| format!("TZ is {name:?}, which is not a known zone")),
        // As in a container with no /etc/localtime.
        (Err(_), Err(_)) => TimeZone::UTC,
    };
    parse_at(text.trim(), &Timestamp::now().to_zoned(zone))
}

/// For clap: a time to come, where a span counts from now.
pub fn parse_future(text: &str) -> Result<Timestamp, String> {
    let time = match text.trim().parse::<Span>().ok().filter(|_| !text.contains(':')) {
        Some(span) => whole_second(Zoned::now().checked_add(span).map_err(|error| error.to_string())?.timestamp()),
        None => parse(text).map_err(|_| "give a date such as 2027-03-01, or how long from now, such as 90d")?,
    };
    if time > Timestamp::now() { Ok(time) } else { Err(format!("{} has passed", show(time))) }
}

/// As in kubectl, 0 is no limit and a bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span =
        text.parse().map(Duration::from_secs).or_else(|_| parse_duration(text)).map_err(|error| error.to_string())?;
    Ok(if span.is_zero() { FOREVER } else { span.min(FOREVER) })
}

fn parse_at(text: &str, now: &Zoned) -> Result<Timestamp, String> {
    if let Ok(zoned) = text.parse::<Zoned>() {
        return Ok(zoned.timestamp());
    }
    if let Ok(time) = text.replace(" UTC", "Z").parse() {
        return Ok(time);
    }
    // jiff would also take a bare number for a date or a time, and drop a zone that it does not know.
    let is_civil = text.contains([':', '-']) && !text.contains(['[', '+']) && !text.starts_with('-');
    let local = if let Some(local) = text.parse::<civil::DateTime>().ok().filter(|_| is_civil) {
        local
    } else if let Some(time) = text.parse::<civil::Time>().ok().filter(|_| is_civil && !text.contains('-')) {
        let day = if time > now.time() { now.date().yesterday().map_err(|_| FORMS)? } else { now.date() };
        day.to_datetime(time)
    } else {
        let span = text.parse::<Span>().ok().filter(|_| !text.contains(':')).ok_or(FORMS)?;
        return Ok(whole_second(now.checked_sub(span.abs()).map_err(|_| FORMS)?.timestamp()));
    };
    let candidates = now.time_zone().to_ambiguous_timestamp(local);
    match candidates.offset() {
        AmbiguousOffset::Unambiguous { .. } => candidates.unambiguous().map_err(|_| FORMS.to_owned()),
        AmbiguousOffset::Gap { before, after } | AmbiguousOffset::Fold { before, after } => {
            Err(format!("the clocks changed around {local}: add its offset, {before} or {after}"))
        }
    }
}

/// In the local zone, and in a form that [`parse`] takes.
pub fn show(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%F %T%:z").to_string()
}

pub fn show_minute(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%F %H:%M%:z").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-03-01T13:30:00.5Z".parse::<Timestamp>().unwrap().to_zoned(zone);
        parse_at(text, &now).map(|time| time.to_string())
    }

    #[test]
    fn a_time_with_no_zone_is_local() {
        for (text, expected) in [
            ("2026-03-01 14:05", "2026-03-01T13:05:00Z"),
            ("2025-07-01T14:05:09", "2025-07-01T12:05:09Z"),
            ("2026-03-01", "2026-02-28T23:00:00Z"),
            ("14:05", "2026-03-01T13:05:00Z"),
            ("23:50", "2026-02-28T22:50:00Z"),
            ("2026-03-01T14:05:00.25Z", "2026-03-01T14:05:00.25Z"),
            ("2026-03-01 14:05 UTC", "2026-03-01T14:05:00Z"),
            ("2026-03-01 14:05-05:00", "2026-03-01T19:05:00Z"),
            ("10m", "2026-03-01T13:20:00Z"),
            ("1h30m ago", "2026-03-01T12:00:00Z"),
            ("2 days ago", "2026-02-27T13:30:00Z"),
        ] {
            assert_eq!(parsed(text).as_deref(), Ok(expected), "{text}");
        }
        let time = "2026-03-01T14:05:09Z".parse().unwrap();
        assert_eq!(parsed(&show(time)), Ok(time.to_string()));
    }

    #[test]
    fn a_time_that_could_mean_two_things_is_refused() {
        for text in ["", "10", "1405", "20260301", "14:05+02:00", "14:05-05:00", "2026-03-01 14:05[No/Where]", "9:05"] {
            assert_eq!(parsed(text), Err(FORMS.to_owned()), "{text}");
        }
        assert!(parsed("2025-10-26 02:30").unwrap_err().ends_with("+02 or +01"));
        assert_eq!(parsed("2025-10-26 02:30+02").unwrap(), "2025-10-26T00:30:00Z");
    }
}
