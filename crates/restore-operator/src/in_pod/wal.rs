//! Marks every entry in a copy of a member's write-ahead log as committed.
//!
//! `--force-new-cluster` drops the entries past the commit index in the log. etcd does not flush that index when
//! nothing else changes, and a follower learns it late, so it can lie behind writes that were acknowledged. Raft itself
//! would keep the whole log of a member that became leader, and so do we.

use std::{
    fs::{self, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use crc_fast::{CrcAlgorithm, Digest};
use prost::Message;

const ENTRY: i64 = 2;
const STATE: i64 = 3;
/// Begins a file, and carries on the checksum of the one before.
const CHECKSUM: i64 = 4;
/// The lower bytes of a frame's first word are its record's length. The top one has the padding, after a set bit.
const LENGTH_BITS: u32 = 56;

#[derive(Message)]
struct Record {
    #[prost(int64, required, tag = 1)]
    kind: i64,
    /// A running checksum over the data of this record and all earlier ones.
    #[prost(uint32, required, tag = 2)]
    checksum: u32,
    #[prost(bytes = "vec", tag = 3)]
    data: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
struct Entry {
    #[prost(uint64, tag = 2)]
    term: u64,
    #[prost(uint64, tag = 3)]
    index: u64,
}

#[derive(Clone, Copy, Message)]
struct HardState {
    #[prost(uint64, required, tag = 1)]
    term: u64,
    #[prost(uint64, required, tag = 2)]
    vote: u64,
    #[prost(uint64, required, tag = 3)]
    commit: u64,
}

/// How one file of the log ends.
#[derive(Default)]
struct Tail {
    /// A later entry replaces those at and past its index, so the last one written is the last of the log.
    entry: Option<Entry>,
    state: Option<HardState>,
    checksum: u32,
    /// Where the intact records end. Zeros follow, or a write that was torn.
    offset: usize,
}

/// Returns the commit index.
pub(super) fn commit_all(directory: &Path) -> io::Result<u64> {
    let mut files = fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "wal"));
    files.sort();
    let newest = files.pop().ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "member/wal holds no log"))?;
    let mut tail = read(&fs::read(&newest)?)?;
    while tail.entry.is_none()
        && let Some(earlier) = files.pop()
    {
        let earlier = read(&fs::read(earlier)?)?;
        (tail.entry, tail.state) = (earlier.entry, tail.state.or(earlier.state));
    }
    let state = tail.state.unwrap_or_default();
    let Some(last) = tail.entry.filter(|last| last.index > state.commit) else { return Ok(state.commit) };
    let data = HardState { term: state.term.max(last.term), commit: last.index, ..state }.encode_to_vec();
    let file = OpenOptions::new().write(true).open(newest)?;
    // etcd takes zeros for the end of the log, and anything else after our record for damage.
    let length = file.metadata()?.len();
    file.set_len(tail.offset as u64)?;
    file.set_len(length)?;
    file.write_all_at(
        &frame(&Record { kind: STATE, checksum: crc32c(tail.checksum, &data), data }),
        tail.offset as u64,
    )?;
    Ok(last.index)
}

/// A bad record ends the log only if it was torn. Cutting at any other would lose committed data silently.
fn read(file: &[u8]) -> io::Result<Tail> {
    let mut tail = Tail::default();
    while let Some(word) = file.get(tail.offset..).and_then(<[u8]>::first_chunk).filter(|word| **word != [0; 8]) {
        let (word, start) = (u64::from_le_bytes(*word), tail.offset + 8);
        let length = (word & ((1 << LENGTH_BITS) - 1)) as usize;
        let end = start + length + (word >> LENGTH_BITS & 7) as usize;
        let record = file.get(start..start + length).and_then(|bytes| Record::decode(bytes).ok());
        let record =
            record.filter(|record| record.kind == CHECKSUM || record.checksum == crc32c(tail.checksum, &record.data));
        match record.as_ref().map(|record| (record.kind, record.data.as_slice())) {
            Some((ENTRY, data)) => tail.entry = Some(Entry::decode(data)?),
            Some((STATE, data)) => tail.state = Some(HardState::decode(data)?),
            Some(_) => {}
            None if is_torn(file, start, end) => break,
            None => {
                let problem = format!("member/wal is damaged at byte {} of a file", tail.offset);
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            }
        }
        (tail.checksum, tail.offset) = (record.map_or(0, |record| record.checksum), end);
    }
    Ok(tail)
}

/// A write that did not end left the file short, or its part of some disk sector still zero.
fn is_torn(file: &[u8], start: usize, end: usize) -> bool {
    const SECTOR: usize = 512;
    let Some(record) = file.get(start..end) else { return end - start < file.len() };
    let (first, rest) = record.split_at((SECTOR - start % SECTOR).min(record.len()));
    [first].into_iter().chain(rest.chunks(SECTOR)).any(|part| part.iter().all(|byte| *byte == 0))
}

fn frame(record: &Record) -> Vec<u8> {
    let record = record.encode_to_vec();
    let padding = record.len().next_multiple_of(8) - record.len();
    let top = if padding == 0 { 0 } else { 0x80 | padding as u64 };
    [&(top << LENGTH_BITS | record.len() as u64).to_le_bytes()[..], &record, &[0; 8][..padding]].concat()
}

fn crc32c(before: u32, data: &[u8]) -> u32 {
    // The state is the sum before its final inversion.
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!before).into());
    digest.update(data);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use quorate_fuzz::{Allowance, fuzz};

    use super::*;

    /// A file with a commit index of 1, and then these entries of 1,000 bytes each.
    fn log(indexes: &[u64]) -> Vec<u8> {
        let state = (STATE, HardState { term: 1, vote: 9, commit: 1 }.encode_to_vec());
        let payload = [&[0x22, 0xE8, 0x07][..], &[7; 1000]].concat();
        let entries =
            indexes.iter().map(|&index| (ENTRY, [Entry { term: 2, index }.encode_to_vec(), payload.clone()].concat()));
        let (mut file, mut checksum) = (Vec::new(), 0);
        for (kind, data) in [state].into_iter().chain(entries) {
            checksum = crc32c(checksum, &data);
            file.extend(frame(&Record { kind, checksum, data }));
        }
        file
    }

    /// The term and the commit index with which the last file ends afterwards.
    fn committed(files: &[Vec<u8>]) -> io::Result<(u64, u64)> {
        let directory = tempfile::tempdir()?;
        let path = |number: usize| directory.path().join(format!("{number}.wal"));
        for (number, file) in files.iter().enumerate() {
            fs::write(path(number), [file, &[0; 4096][..]].concat())?;
        }
        commit_all(directory.path())?;
        let state = read(&fs::read(path(files.len() - 1))?)?.state.unwrap_or_default();
        Ok((state.term, state.commit))
    }

    #[test]
    fn the_checksum_is_crc_32c_and_carries_on_from_record_to_record() {
        assert_eq!(crc32c(crc32c(crc32c(0, b"1234"), b""), b"56789"), 0xE306_9283);
    }

    #[test]
    fn the_commit_index_becomes_that_of_the_last_entry_written() {
        assert_eq!(committed(&[log(&[2, 3, 4])]).unwrap(), (2, 4));
        assert_eq!(committed(&[log(&[2, 3, 4, 3])]).unwrap(), (2, 3), "a new leader cut the log");
        assert_eq!(committed(&[log(&[2, 3]), log(&[])]).unwrap(), (2, 3), "the newest file was just begun");
        assert_eq!(committed(&[log(&[1])]).unwrap(), (1, 1));
    }

    #[test]
    fn a_torn_last_record_is_dropped_and_damage_is_refused() {
        let whole = log(&[2, 3, 4]);
        assert_eq!(committed(&[whole[..whole.len() - 700].to_vec()]).unwrap(), (2, 3));
        let mut damaged = whole;
        damaged[1500] ^= 1;
        assert!(committed(&[damaged]).unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn a_fuzzed_log_is_read_or_refused() {
        let state = HardState { term: 1, vote: 9, commit: 1 }.encode_to_vec();
        // Short records, so that damage often hits a length.
        let short = frame(&Record { kind: STATE, checksum: crc32c(0, &state), data: state });
        let samples =
            [log(&[2, 3]), [frame(&Record { kind: CHECKSUM, checksum: 0, data: Vec::new() }), short].concat()];
        fuzz(&samples, Allowance::USUAL, |file| read(file).is_ok() & committed(&[log(&[2]), file.to_vec()]).is_ok());
    }
}
