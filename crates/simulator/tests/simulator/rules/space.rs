//! Defragmentation, the quota and the NOSPACE alarm.

use super::*;

const MIB: i64 = 1 << 20;

fn with_quota(mebibytes: i64) -> Moment {
    let quota = from_value(json!({"quota": format!("{mebibytes}Mi")})).unwrap();
    Moment::settled_with(|model| model.edit(format_args!("quota"), |spec| spec.etcd = quota)).after(10_000)
}

fn sized(moment: &Moment, size: i64, free: i64) -> Moment {
    moment.answer(1, |answer| (answer.db_size, answer.db_size_in_use) = (size, size - free))
}

fn defragmented(moment: &Moment, seconds: u64, shrank: bool) -> Moment {
    let revision = moment.view(|view| view.quorum.unwrap().revision);
    moment.record(1, |member| member.defragmented = Some(Defragmented { time: moment.ago(seconds), revision, shrank }))
}

fn is_due(moment: &Moment) -> bool {
    moment.plan().status.defragmentation.is_some_and(|record| record.member == moment.names[1])
}

#[test]
fn a_member_is_defragmented_when_half_of_it_is_free_or_it_nears_its_quota() {
    let sound = with_quota(1000);
    for (size, free, expected) in [
        (200 * MIB, 100 * MIB, true),
        (150 * MIB, 100 * MIB - 1, false),
        (400 * MIB, 200 * MIB - 1, false),
        (800 * MIB + 1, 100 * MIB, true),
        (800 * MIB, 100 * MIB, false),
        (850 * MIB, 100 * MIB - 1, false),
        (950 * MIB, 0, false),
    ] {
        assert_eq!(is_due(&sized(&sound, size, free)), expected, "{size} bytes, {free} free");
    }
    let worth_it = sized(&sound, 200 * MIB, 100 * MIB);
    assert_eq!([599, 600].map(|seconds| is_due(&defragmented(&worth_it, seconds, true))), [false, true]);
    let capacity = |bytes: i64| worth_it.volume(1, |volume| volume.capacity_bytes = bytes.unsigned_abs());
    assert!(is_due(&capacity(812 * MIB)));
    capacity(812 * MIB - 1).says("TooLittleDisk: m1");
}

#[test]
fn a_slot_defragments_each_member_once_that_has_a_twentieth_to_win() {
    let scheduled = settled().set("defragment", json!({"schedule": "0 * * * *"})).stored();
    let at_slot = scheduled.after(3600 - scheduled.now.as_second().unsigned_abs() % 3600);
    let some_free = sized(&at_slot, 100 * MIB, 5 * MIB);
    assert!(is_due(&some_free) && !is_due(&sized(&at_slot, 100 * MIB, 5 * MIB - 1)));
    assert_eq!([1, 0].map(|seconds| is_due(&defragmented(&some_free, seconds, true))), [true, false]);
    assert!(!is_due(&sized(&scheduled, 100 * MIB, 5 * MIB)));
}

#[test]
fn a_full_database_is_compacted_and_defragmented_until_nothing_helps() {
    let alarmed = with_quota(1000).alarmed(AlarmKind::NoSpace);
    let history = |answer: &mut Answer| answer.quorum.as_mut().unwrap().has_history = true;
    let full = |free| sized(&alarmed, 900 * MIB + 1, free);
    full(0).answers(history).says("Compacting its history").does("compact to revision");
    settled().answers(history).says("Settled");
    assert!(is_due(&full(0)) && !is_due(&alarmed));
    let tried = defragmented(&full(0), 0, true);
    tried.says("QuotaFull").says("on m1").does_not("clear the");
    assert!(is_due(&tried.answers(|answer| answer.quorum.as_mut().unwrap().revision += 1)));
    for (free, seconds, shrank, expected) in [
        (50 * MIB, 0, true, true),
        (50 * MIB - 1, 0, true, false),
        (50 * MIB, 0, false, false),
        (50 * MIB, 600, false, true),
    ] {
        assert_eq!(is_due(&defragmented(&full(free), seconds, shrank)), expected, "{free}, {seconds} s, {shrank}");
    }
    sized(&alarmed, 900 * MIB, 0).says("Alarm: etcd refuses writes").does("clear the NoSpace alarm");
}

#[test]
fn nospace_is_cleared_only_in_a_sound_cluster_of_ours() {
    let sound = settled();
    sound.down(1, Running).alarmed(AlarmKind::NoSpace).does("clear the NoSpace alarm");
    for unsound in [
        sound.dropped(),
        sound.alarmed(AlarmKind::Corrupt),
        sound.down(1, Running).down(2, Running),
        Moment::adopted(3, VOLUMES, "3.3.27"),
        Moment::joined(3, 3),
    ] {
        unsound.alarmed(AlarmKind::NoSpace).does_not("clear the");
    }
}

#[test]
fn a_member_is_called_once_its_clients_are_gone_and_at_most_twice() {
    let announced = sized(&settled(), 200 * MIB, 100 * MIB).stored();
    announced.says("it still has clients").does("take m1 out").does_not("defragment");
    let closed = announced.pod(1, |pod| pod.gate_open = false);
    sized(&closed, 199 * MIB, 100 * MIB).does("defragment m1");
    closed.stored().does("defragment m1").stored().says("Defragmented m1").does_not("defragment m1");
    sized(&closed.stored(), 100 * MIB, 0).says("Defragmented m1");
    assert!(closed.stored().down(1, Running).plan().status.defragmentation.is_some());
    assert!(closed.down(1, Running).plan().status.defragmentation.is_none());

    let alone = Moment::settled(1, VOLUMES).answers(|answer| answer.db_size = 200 * MIB).stored();
    alone.does("defragment m0").does_not("take m0 out");
    let paused = announced.stored().pod(1, |pod| pod.gate_open = false).set("paused", json!(true));
    paused.does("admit m1").down(1, Running).does_not("admit");
}

#[test]
fn an_unset_quota_falls_only_if_the_data_takes_less_than_half_of_it() {
    let sound = settled();
    let fitting = quota_for(3 << 30);
    let quota = |old, size| {
        let changed = sound.status(|status| status.defaults.as_mut().unwrap().quota = Some(old));
        changed.record(1, |member| member.db_size = Some(size)).view(|view| view.defaults().quota.unwrap())
    };
    assert_eq!([quota(fitting - 1, fitting), quota(fitting + 1, fitting / 2 - 1)], [fitting; 2]);
    assert_eq!([quota(fitting + 1, fitting / 2), quota(fitting + 1, fitting)], [fitting + 1; 2]);
}
