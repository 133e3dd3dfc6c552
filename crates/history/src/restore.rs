//! Writes a state as the database that a restored cluster starts from.

use std::{
    collections::HashMap,
    io::{Seek, Write},
};

use prost::Message;

use crate::{
    Error, Snapshot, State,
    fold::Entries,
    schema::{self, Alarm, Lease, User},
};

/// What a restore changes.
pub struct Restore {
    /// The revision at which etcd is to start, with all earlier ones compacted. It must not be below the state's.
    pub revision: i64,
    /// Gives each lease a new ID, so that its holder cannot renew it.
    pub ends_leases: bool,
    /// The shortest TTL that a lease gets, in seconds.
    pub least_ttl: i64,
    /// The TTL of the [unknown](State::unknown_leases) leases.
    pub unknown_ttl: i64,
    /// A bcrypt hash to take the place of root's.
    pub root_password_hash: Option<String>,
    /// Removes every role but root, and every user but a root whose password is replaced.
    pub drops_users: bool,
}

/// What etcd must answer once it has started on the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restored {
    pub keys: usize,
    /// Of HashKV.
    pub digest: u32,
}

impl Snapshot {
    /// `None` if authentication is off. The hash is empty if root has no password.
    pub fn root_password_hash(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if self.get(schema::AUTH, schema::AUTH_ENABLED)?.is_none_or(|flag| flag != [1]) {
            return Ok(None);
        }
        Ok(Some(root(self.get(schema::USERS, schema::ROOT)?.as_ref())?.password_hash))
    }

    /// Whether its cluster had found that some member's data differs from the others'.
    pub fn has_corrupt_alarm(&mut self) -> Result<bool, Error> {
        let is_corrupt = |key: &Vec<u8>| Alarm::decode(&key[..]).is_ok_and(|alarm| alarm.kind == Alarm::CORRUPT);
        Ok(self.names(schema::ALARMS)?.iter().any(is_corrupt))
    }

    pub fn has_leases(&mut self) -> Result<bool, Error> {
        Ok(!self.names(schema::LEASES)?.is_empty())
    }
}

impl State {
    /// Writes a database with no checksum into an empty file.
    pub fn write_restored(mut self, file: impl Write + Seek, restore: &Restore) -> Result<Restored, Error> {
        if restore.revision > self.revision {
            self.revision = restore.revision;
            self.deletions.clear();
        }
        let ended = restore.ends_leases.then(|| self.end_leases(restore.unknown_ttl)).transpose()?;
        let digest = self.write_database(file, restore.unknown_ttl, |bucket, entries| {
            if restore.drops_users && [schema::USERS, schema::ROLES].contains(&bucket) {
                entries.retain(|name, _| name == schema::ROOT && restore.root_password_hash.is_some());
            }
            match (bucket, &ended, &restore.root_password_hash) {
                (schema::LEASES, ended, _) => {
                    ended.iter().for_each(|ended| entries.clone_from(ended));
                    for stored in entries.values_mut() {
                        // This also drops a checkpoint of the time left, which etcd would go by.
                        let Lease { id, ttl } = read_lease(stored)?;
                        *stored = Lease { id, ttl: ttl.max(restore.least_ttl) }.encode_to_vec();
                    }
                }
                (schema::USERS, _, Some(hash)) => {
                    let mut user = User { password_hash: hash.clone().into(), ..root(entries.get(schema::ROOT))? };
                    user.roles.retain(|role| !restore.drops_users || role.as_bytes() == schema::ROOT);
                    entries.insert(schema::ROOT.to_vec(), user.encode_to_vec());
                }
                // A token that was issued for the old password names the old auth revision.
                (schema::AUTH, _, hash) if hash.is_some() || restore.drops_users => {
                    let stored = entries.get(schema::AUTH_REVISION).and_then(|bytes| bytes.first_chunk().copied());
                    let next = stored.map_or(1, u64::from_be_bytes).saturating_add(1);
                    entries.insert(schema::AUTH_REVISION.to_vec(), next.to_be_bytes().to_vec());
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(Restored { keys: self.keys.len(), digest })
    }

    /// Moves each key to a new lease. Returns the bucket of those leases.
    fn end_leases(&mut self, unknown_ttl: i64) -> Result<Entries, Error> {
        let mut ttls = HashMap::new();
        self.values.snapshot.for_each(schema::LEASES, |entry| {
            let lease = read_lease(entry.value)?;
            ttls.insert(lease.id, lease.ttl);
            Ok::<_, Error>(())
        })?;
        ttls.extend(&self.ttls);
        let old = self.leases_in_use();
        // Counted from the revision, so that no two restores of a cluster give out the same ID.
        let unused = (self.revision..i64::MAX).filter(|id| !ttls.contains_key(id) && !old.contains(id));
        let new: HashMap<_, _> = old.iter().copied().zip(unused).collect();
        for key in self.keys.values_mut().filter(|key| key.lease != 0) {
            key.lease = *new.get(&key.lease).ok_or_else(|| Error::damaged("has a revision that is too high"))?;
        }
        let entry = |(old, &id): (&i64, &i64)| {
            let ttl = ttls.get(old).copied().unwrap_or(unknown_ttl);
            (id.to_be_bytes().to_vec(), Lease { id, ttl }.encode_to_vec())
        };
        Ok(new.iter().map(entry).collect())
    }
}

fn read_lease(stored: &[u8]) -> Result<Lease, Error> {
    Lease::decode(stored).map_err(|_| Error::damaged("has a lease that cannot be read"))
}

fn root(stored: Option<&Vec<u8>>) -> Result<User, Error> {
    let user = stored.and_then(|bytes| User::decode(&bytes[..]).ok());
    user.ok_or_else(|| Error::damaged("has authentication on, and no user root"))
}

#[cfg(test)]
mod tests {
    use std::{env::temp_dir, io::Cursor};

    use super::*;
    use crate::{
        Change,
        testing::{delete, put, with_entries},
    };

    const KEEP: Restore = Restore {
        revision: 100,
        ends_leases: false,
        least_ttl: 10,
        unknown_ttl: 60,
        root_password_hash: None,
        drops_users: false,
    };

    /// The third field of a lease, which etcd writes if it has lease checkpoints.
    const TWO_SECONDS_LEFT: [u8; 2] = [3 << 3, 2];

    fn user(hash: &str, roles: &[&str]) -> Vec<u8> {
        let roles = roles.iter().map(|role| role.to_string()).collect();
        User { name: schema::ROOT.into(), password_hash: hash.into(), roles }.encode_to_vec()
    }

    /// At revision 3. The TTL of lease 101 is unknown, and 100 and 101 are the first IDs that a restore would give.
    fn source() -> Snapshot {
        let puts = vec![Change { lease: 7, ..put("a", "") }, Change { lease: 101, ..put("b", "") }, put("c", "")];
        let lease = |id, ttl| Lease { id, ttl }.encode_to_vec();
        with_entries(
            &[[puts, vec![put("d", "")]].concat(), vec![delete("d")]],
            &[
                (schema::LEASES, &7i64.to_be_bytes(), &lease(7, 5)),
                (schema::LEASES, &100i64.to_be_bytes(), &[lease(100, 30), TWO_SECONDS_LEFT.to_vec()].concat()),
                (schema::AUTH, schema::AUTH_ENABLED, &[1]),
                (schema::AUTH, schema::AUTH_REVISION, &41u64.to_be_bytes()),
                (schema::USERS, schema::ROOT, &user("old", &["reader", "root"])),
                (schema::USERS, b"guest", b""),
                (schema::ROLES, schema::ROOT, b""),
                (schema::ROLES, b"reader", b""),
                (schema::ALARMS, &Alarm { kind: Alarm::NO_SPACE }.encode_to_vec(), b""),
                (schema::ALARMS, &Alarm { kind: Alarm::CORRUPT }.encode_to_vec(), b""),
            ],
        )
    }

    fn restored(restore: &Restore) -> (Restored, Snapshot) {
        let (state, mut file) = (State::at(source(), 3, |_| true, &temp_dir()).unwrap(), Cursor::new(Vec::new()));
        (state.write_restored(&mut file, restore).unwrap(), Snapshot::open(file).unwrap())
    }

    #[test]
    fn the_revision_moves_on_and_only_the_same_one_keeps_its_deletions() {
        for (revision, changes) in [(3, 4), (100, 3)] {
            let (outcome, mut snapshot) = restored(&Restore { revision, ..KEEP });
            assert_eq!((snapshot.revision(), snapshot.oldest_revision(), outcome.keys), (revision, revision, 3));
            let (mut hashed, mut records, mut seen) = (schema::KEYS.to_vec(), 0, 0);
            let hash = |entry: crate::bolt::Entry| {
                hashed.extend([entry.key, entry.value].concat());
                records += 1;
                Ok::<_, Error>(())
            };
            snapshot.for_each(schema::KEYS, hash).unwrap();
            let count = |_, _: Change| {
                seen += 1;
                Ok::<_, Error>(())
            };
            snapshot.for_each_change(count).unwrap();
            assert_eq!((records, seen), (4, changes));
            assert_eq!(u64::from(outcome.digest), crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &hashed));
        }
    }

    #[test]
    fn leases_last_the_least_ttl_under_their_own_ids_or_under_unused_ones() {
        for (ends_leases, of_keys, ttls) in [
            (false, [7, 101, 0], vec![(7, 10), (100, 30), (101, 60)]),
            (true, [102, 103, 0], vec![(102, 10), (103, 60)]),
        ] {
            let (mut snapshot, mut found) = (restored(&Restore { ends_leases, ..KEEP }).1, Vec::new());
            let note = |entry: crate::bolt::Entry| {
                assert!(!entry.value.ends_with(&TWO_SECONDS_LEFT));
                read_lease(entry.value).map(|lease| found.push((lease.id, lease.ttl)))
            };
            snapshot.for_each(schema::LEASES, note).unwrap();
            assert_eq!(found, ttls);
            let state = State::at(snapshot, 100, |_| true, &temp_dir()).unwrap();
            assert_eq!(state.keys().map(|(_, key)| key.lease).collect::<Vec<_>>(), of_keys);
        }
    }

    #[test]
    fn users_change_only_as_asked_and_then_no_earlier_token_is_valid() {
        for (hash, drops_users, root, names, auth_revision) in [
            (None, false, Some(user("old", &["reader", "root"])), 2, 41u64),
            (Some("new"), false, Some(user("new", &["reader", "root"])), 2, 42),
            (Some("new"), true, Some(user("new", &["root"])), 1, 42),
            (None, true, None, 0, 42),
        ] {
            let mut snapshot = restored(&Restore { root_password_hash: hash.map(Into::into), drops_users, ..KEEP }).1;
            assert_eq!(snapshot.get(schema::USERS, schema::ROOT).unwrap(), root);
            assert_eq!([schema::USERS, schema::ROLES].map(|bucket| snapshot.names(bucket).unwrap().len()), [names; 2]);
            let stored = snapshot.get(schema::AUTH, schema::AUTH_REVISION).unwrap().unwrap();
            assert_eq!(stored, auth_revision.to_be_bytes());
        }
    }

    #[test]
    fn a_snapshot_tells_its_password_alarms_and_leases() {
        let facts = |mut snapshot: Snapshot| {
            let hash = snapshot.root_password_hash().unwrap();
            (hash, snapshot.has_corrupt_alarm().unwrap(), snapshot.has_leases().unwrap())
        };
        assert_eq!(facts(source()), (Some(b"old".to_vec()), true, true));
        let full = Alarm { kind: Alarm::NO_SPACE }.encode_to_vec();
        let plain = with_entries(&[], &[(schema::AUTH, schema::AUTH_ENABLED, &[0]), (schema::ALARMS, &full, b"")]);
        assert_eq!(facts(plain), (None, false, false));
        let alarms = restored(&KEEP).1.names(schema::ALARMS).unwrap();
        assert_eq!(alarms, [Alarm { kind: Alarm::CORRUPT }.encode_to_vec()].into());
    }
}
