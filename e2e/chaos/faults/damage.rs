//! What is done to a member's data directory. etcd must notice each at its next start.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

pub type Damage = fn(&Path) -> io::Result<()>;

const DATABASE: &str = "member/snap/db";
const WAL: &str = "member/wal";

pub const OF_DATABASE: [Damage; 3] = [
    |data| overwrite(&data.join(DATABASE), 0, 32 << 10),
    |data| File::options().write(true).open(data.join(DATABASE))?.set_len(8 << 10),
    |data| fs::remove_file(data.join(DATABASE)),
];

pub const OF_WAL: [Damage; 2] = [overwrite_in_wal, |data| fs::remove_dir_all(data.join(WAL))];

fn overwrite_in_wal(data: &Path) -> io::Result<()> {
    let files = fs::read_dir(data.join(WAL))?.flatten().map(|file| file.path());
    let newest = files.filter(|file| file.extension().is_some_and(|ending| ending == "wal")).max();
    overwrite(&newest.ok_or(io::ErrorKind::NotFound)?, 512, 64)
}

fn overwrite(file: &Path, offset: u64, length: usize) -> io::Result<()> {
    let file = File::options().write(true).open(file)?;
    file.write_all_at(&vec![0xa5; length], offset)?;
    file.sync_all()
}
