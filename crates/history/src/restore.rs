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
                        let lease = read_lease(stored)?;
                        if lease.ttl < restore.least_ttl {
                            *stored = Lease { ttl: restore.least_ttl, ..lease }.encode_to_vec();
                        }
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
