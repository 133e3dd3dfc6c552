//! Keeps the values of a log in a file, so that they take no memory.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

const BUFFER: usize = 256 << 10;

pub(crate) struct Spill {
    folder: PathBuf,
    /// It has no name, so it cannot outlive the process. It is made when the buffer first fills.
    file: Option<File>,
    written: u64,
    buffer: Vec<u8>,
}

impl Spill {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), file: None, written: 0, buffer: Vec::new() }
    }

    pub fn another(&self) -> Self {
        Self::new(&self.folder)
    }

    pub fn size(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    /// Returns the offset.
    pub fn push(&mut self, value: &[u8]) -> io::Result<u64> {
        if self.buffer.len() >= BUFFER {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile_in(&self.folder)?),
            };
            file.seek(SeekFrom::Start(self.written))?;
            file.write_all(&self.buffer)?;
            self.written += self.buffer.len() as u64;
            self.buffer.clear();
        }
        let offset = self.size();
        self.buffer.extend_from_slice(value);
        Ok(offset)
    }

    /// The range must be that of one value.
    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match &mut self.file {
            Some(file) if offset < self.written => {
                let mut value = vec![0; length];
                file.seek(SeekFrom::Start(offset))?;
                file.read_exact(&mut value)?;
                Ok(value)
            }
            _ => Ok(self.buffer[(offset - self.written) as usize..][..length].to_vec()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_made_only_once_the_buffer_is_full() {
        let mut spill = Spill::new(Path::new("/no/such/folder"));
        assert!((0..256).all(|_| spill.push(&[0; 1024]).is_ok()));
        assert_eq!(spill.push(b"").unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
