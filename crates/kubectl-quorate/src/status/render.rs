//! Reports as text.

use console::style;
use jiff::Timestamp;
use quorate_core::api::{ConditionStatus, HibernationPhase, LogPoint, MemberState, SourceMemberStatus};

use super::{
    report::{Backup, Drill, Member, Report, Window},
    retired,
    survey::{Concern, Severity},
};
use crate::output::{bytes, count, heading, or_dash, plain, relative, table};

pub fn one(report: &Report, now: Timestamp) -> String {
    let title = format!("{}/{}", report.namespace, report.name);
    let mut parts = vec![format!("{}: {}\n", style(title).bold(), verdict(report)), table(facts(report, now))];
    if !report.members.is_empty() && !report.is_in(HibernationPhase::Stopped) {
        let head = heading(&["MEMBER", "ROLE", "NODE", "VERSION", "SPACE", "HEALTH"]);
        parts.push(table(
            [head]
                .into_iter()
                .chain(report.members.iter().map(member))
                .chain(report.source_members.iter().map(source_member)),
        ));
    }
    let backups = report.backups.iter().flat_map(|entry| backup(entry, now));
    parts.push(table(backups.chain(report.drills.iter().map(|entry| drill(entry, now)))));
    let retired = retired::describe(&report.retired_claims, &report.namespace).into_iter().enumerate();
    parts.push(table(retired.map(|(index, line)| fact(if index == 0 { "Retired claims" } else { "" }, line))));
    parts.push(report.attention.iter().map(|entry| concern("", entry)).collect());
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

pub fn many(reports: &[Report], everywhere: bool, now: Timestamp) -> String {
    let name = |report: &Report| {
        if everywhere { format!("{}/{}", report.namespace, report.name) } else { report.name.clone() }
    };
    let row = |report: &Report| {
        let backup = report.backups.iter().filter_map(|backup| backup.last_success).max();
        let proving = report.drills.iter().filter(|drill| drill.passed.is_some());
        let drill = proving.filter_map(|drill| Some(drill.last_success.as_ref()?.started_at)).max();
        let [backup, drill] = [backup, drill].map(|time| or_dash(time.map(|time| relative(time, now))));
        let space =
            or_dash(report.members.iter().filter_map(Member::fullness).max().map(|percent| format!("{percent}%")));
        let version = or_dash(Some(&report.version));
        format!(
            "{}\t{}/{}\t{version}\t{space}\t{backup}\t{drill}\t{}",
            name(report),
            report.healthy,
            report.size,
            verdict(report)
        )
    };
    let head = heading(&["NAME", "HEALTHY", "VERSION", "SPACE", "LAST BACKUP", "LAST DRILL", "STATE"]);
    let mut text = table([head].into_iter().chain(reports.iter().map(row))) + "\n";
    for report in reports {
        let grave = report.attention.iter().filter(|entry| entry.severity > Severity::Note);
        text.extend(grave.map(|entry| concern(&format!("{}: ", name(report)), entry)));
    }
    text
}

fn verdict(report: &Report) -> String {
    match (report.available, report.worst()) {
        (_, None | Some(Severity::Note)) if report.is_in(HibernationPhase::Stopped) => style("hibernated").cyan(),
        _ if report.is_in(HibernationPhase::Stopped) => style("hibernated, and needs attention").yellow(),
        (ConditionStatus::False, None | Some(Severity::Note)) if report.is_in(HibernationPhase::Waking) => {
            style("waking").cyan()
        }
        (ConditionStatus::False, _) => style("not available").red(),
        (ConditionStatus::Unknown, _) => style("not known to be available").red(),
        (_, Some(Severity::Critical)) => style("available, and needs attention now").red(),
        (_, Some(Severity::Warning)) => style("available, and needs attention").yellow(),
        _ => style("available and backed up").green(),
    }
    .bold()
    .to_string()
}

fn fact(label: &str, text: String) -> String {
    format!("{}\t{text}", style(label).bold())
}

fn facts(report: &Report, now: Timestamp) -> Vec<String> {
    let certificates = report.certificates.as_ref().map_or("none".to_owned(), |found| {
        let ca = found.ca_expires.map(|time| format!(", the CAs {}", relative(time, now))).unwrap_or_default();
        let renewal = if found.automatic { "the operator renews them" } else { "yours to renew" };
        format!("expire {}{ca}; {renewal}", relative(found.expire, now))
    });
    let authentication = if report.authentication { ", with authentication" } else { "" };
    let (version, leader) = (or_dash(Some(&report.version)), report.leader.as_deref().unwrap_or("nobody"));
    let members = match report.hibernation.filter(|_| report.is_in(HibernationPhase::Stopped)) {
        Some(stopped) => format!("{} stopped {}, and keep their volumes", stopped.size, relative(stopped.since, now)),
        None => format!("{} of {} healthy, led by {}", report.healthy, report.size, plain(leader)),
    };
    let upgrade = report.upgrade.as_ref().map(|upgrade| {
        let plan: Vec<_> = upgrade.plan.iter().map(ToString::to_string).collect();
        fact("Upgrade", format!("to {}", plain(&plan.join(", then "))))
    });
    let mut facts = vec![
        fact("etcd", format!("{version}, at revision {} or later", report.revision)),
        fact("Members", members),
        fact("Clients", format!("{}{authentication}", or_dash(report.endpoint.as_ref()))),
        fact("Certificates", certificates),
    ];
    facts.extend(upgrade);
    facts
}

fn source_member(member: &SourceMemberStatus) -> String {
    let role = if member.learner { "learner" } else { "voter" };
    let health = if member.healthy { style("healthy").green() } else { style("unhealthy").red() };
    format!("{}\tsource's {role}\t-\t-\t-\t{health}", or_dash(Some(&member.name)))
}

fn member(member: &Member) -> String {
    let role = match member.state {
        MemberState::Active => or_dash(member.role.map(|role| format!("{role:?}"))),
        other => format!("{other:?}"),
    };
    let share = member.fullness().zip(member.quota).map(|(percent, quota)| format!(", {percent}% of {}", bytes(quota)));
    let space = or_dash(member.db_size.map(|size| bytes(size) + &share.unwrap_or_default()));
    let health = match member.problem.as_str() {
        _ if member.healthy => style("healthy".to_owned()).green(),
        "" => style("unhealthy".to_owned()).red(),
        problem => style(plain(problem)).red(),
    };
    let (node, version) = (or_dash(member.node.as_ref()), or_dash(Some(&member.version)));
    format!("{}\t{}\t{node}\t{version}\t{space}\t{health}", plain(&member.name), role.to_lowercase())
}

fn backup(backup: &Backup, now: Timestamp) -> Vec<String> {
    let last = backup.last_success.map(|time| {
        let size = backup.size.map(|size| format!(", {}", bytes(size))).unwrap_or_default();
        let encrypted = if backup.encrypted { ", encrypted" } else { "" };
        format!("{}, revision {}{size}{encrypted}", relative(time, now), or_dash(backup.revision))
    });
    let text = format!("{}: {}{}", backup.name, last.as_deref().unwrap_or("none yet"), next(backup.next_run, now));
    let mut rows = vec![fact("Last backup", text)];
    rows.extend(backup.path.as_ref().map(|path| format!("\t{}", style(plain(path)).dim())));
    match &backup.window {
        Some(found) => rows.extend(window(found, now)),
        None if backup.continuous => rows.push(fact("Restorable", "no point of the change log".to_owned())),
        None => {}
    }
    rows
}

fn window(window: &Window, now: Timestamp) -> Vec<String> {
    // Rounded up, so that the time can be given to a restore as it is.
    let start = |point: LogPoint| {
        let second = point.time.as_second() + i64::from(point.time.subsec_nanosecond() > 0);
        format!("{} (revision {})", Timestamp::from_second(second).unwrap_or(point.time), point.revision)
    };
    let end = |point: LogPoint| format!("{:.0} (revision {})", point.time, point.revision);
    let as_of = window.measured_at.map(|time| format!(", as of {}", relative(time, now))).unwrap_or_default();
    let to = match (window.behind_since, window.lag_seconds) {
        (Some(since), _) => format!("{}; behind since {}", end(window.to), relative(since, now)),
        _ if !window.following => format!("{}, which was {}", end(window.to), relative(window.to.time, now)),
        (_, 0) => "the latest write".to_owned(),
        (_, lag) => format!("{lag}s before the latest write{as_of}"),
    };
    let gaps = window.gaps.iter().map(|gap| match gap.before {
        Some(before) => format!("\tnot between {} and {}", end(gap.after), start(before)),
        None => format!("\tnot after {}", end(gap.after)),
    });
    let but = if window.gaps.is_empty() { String::new() } else { format!(", with {}", count(gaps.len(), "gap")) };
    [fact("Restorable", format!("from {} to {to}{but}", start(window.from)))].into_iter().chain(gaps).collect()
}

fn drill(drill: &Drill, now: Timestamp) -> String {
    let passed = drill.last_success.as_ref().map(|run| {
        let keys = if run.keys == 1 { "1 key".to_owned() } else { format!("{} keys", run.keys) };
        format!("{}, revision {} with {keys} in {}s", relative(run.started_at, now), run.revision, run.seconds)
    });
    let result = match (drill.passed, passed) {
        (Some(false), Some(last)) => format!("{}; it last passed {last}", style("failed").red()),
        (Some(false), None) => style("failed").red().to_string(),
        (None, Some(last)) => format!("{}; it last passed {last}", style("not proven since a change").yellow()),
        (_, Some(last)) => format!("{} {last}", style("passed").green()),
        (_, None) => "none yet".to_owned(),
    };
    fact("Last drill", format!("{}: {result}{}", drill.name, next(drill.next_run, now)))
}

fn next(run: Option<Timestamp>, now: Timestamp) -> String {
    run.map(|time| format!("; next {}", relative(time, now))).unwrap_or_default()
}

fn concern(cluster: &str, concern: &Concern) -> String {
    let severity = match concern.severity {
        Severity::Note => style("note:").cyan(),
        Severity::Warning => style("warning:").yellow(),
        Severity::Critical => style("critical:").red(),
    };
    let text = format!("{cluster}{}: {}: {}", concern.object, concern.reason, concern.message);
    format!("{} {}\n", severity.bold(), plain(&text))
}
