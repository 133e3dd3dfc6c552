//! Takes a snapshot out of the gzip, tar or zip in which another tool has put it.

use std::{
    fs::File,
    io::{Cursor, Read, Seek, Write},
    path::Path,
};

use flate2::read::MultiGzDecoder;
use zip::ZipArchive;

use crate::{
    Error,
    bolt::{HEADER, MAGIC},
};

/// Sixteen times the largest quota that etcd suggests.
const LARGEST: u64 = 128 << 30;
/// A tar's mark is in its first block.
const HEAD: u64 = 512;

/// Whether a file that begins so needs no unpacking. 20 bytes tell.
pub fn is_database(head: &[u8]) -> bool {
    head.get(HEADER..).is_some_and(|rest| rest.starts_with(&MAGIC.to_le_bytes()))
}

/// Copies the one database that `packed` is, or holds, to a nameless file in the folder `scratch`.
///
/// It goes by content, not by names. Other files in a tar or a zip are passed over.
pub fn unpack(packed: impl Read, scratch: &Path) -> Result<File, Error> {
    unpack_within(packed, scratch, LARGEST)
}

/// As [`unpack`], for a folder that has room for `most` bytes.
pub fn unpack_within(packed: impl Read, folder: &Path, most: u64) -> Result<File, Error> {
    let scratch = Scratch { folder, most };
    let (head, packed) = peek(packed)?;
    if head.starts_with(&[0x1f, 0x8b]) {
        let (head, inner) = peek(MultiGzDecoder::new(packed))?;
        return extract(&head, inner, scratch);
    }
    extract(&head, packed, scratch)
}

fn extract(head: &[u8], mut content: impl Read, scratch: Scratch) -> Result<File, Error> {
    let mut search = Search { scratch, found: None };
    if is_database(head) {
        return save(content, scratch);
    } else if head.starts_with(b"PK\x03\x04") {
        let mut zip = ZipArchive::new(save(content, scratch)?).map_err(undecodable)?;
        for index in 0..zip.len() {
            let entry = zip.by_index(index).map_err(undecodable)?;
            search.consider(String::from_utf8_lossy(entry.name_raw()).into_owned(), entry)?;
        }
    } else if head.get(257..).is_some_and(|rest| rest.starts_with(b"ustar")) {
        // Raw, since a long name would be read into memory whatever its length.
        for entry in tar::Archive::new(&mut content).entries().map_err(undecodable)?.raw(true) {
            let entry = entry.map_err(undecodable)?;
            search.consider(String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry)?;
        }
        // gzip's own checksum comes after the tar's end, and is the only one that a `snap/db` has.
        std::io::copy(&mut content.take(LARGEST), &mut std::io::sink()).map_err(undecodable)?;
    } else if head.len() < HEAD as usize {
        return Err(Error::damaged(format!("ends after {} bytes, and holds no etcd database", head.len())));
    }
    search.found.map(|(_, file)| file).ok_or_else(|| Error::damaged("holds no etcd database"))
}

#[derive(Clone, Copy)]
struct Scratch<'a> {
    folder: &'a Path,
    most: u64,
}

struct Search<'a> {
    scratch: Scratch<'a>,
    found: Option<(String, File)>,
}

impl Search<'_> {
    fn consider(&mut self, name: String, content: impl Read) -> Result<(), Error> {
        let (head, content) = peek(content)?;
        if is_database(&head) {
            if let Some((first, _)) = self.found.take() {
                return Err(Error::SeveralDatabases(first, name));
            }
            self.found = Some((name, save(content, self.scratch)?));
        }
        Ok(())
    }
}

/// Also returns a reader that is back at the start.
fn peek<R: Read>(mut reader: R) -> Result<(Vec<u8>, impl Read + use<R>), Error> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD).read_to_end(&mut head).map_err(undecodable)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

fn save(mut content: impl Read, scratch: Scratch) -> Result<File, Error> {
    let mut file = tempfile::tempfile_in(scratch.folder).map_err(Error::Write)?;
    let (mut buffer, mut size) = (vec![0; 128 << 10], 0);
    loop {
        let length = content.read(&mut buffer).map_err(undecodable)?;
        if length == 0 {
            return file.rewind().map(|()| file).map_err(Error::Write);
        }
        size += length as u64;
        if size > scratch.most {
            return Err(Error::TooLarge(scratch.most));
        }
        file.write_all(&buffer[..length]).map_err(Error::Write)?;
    }
}

fn undecodable(cause: impl std::fmt::Display) -> Error {
    Error::damaged(format!("cannot be decoded: {cause}"))
}
