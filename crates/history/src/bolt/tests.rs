//! Pages that are laid out by hand, at the edges of what the format allows.

use std::io::Cursor;

use super::*;
use crate::Error;

const PAGE: usize = 512;

fn meta(pages: u64, transaction: u64) -> Meta {
    Meta { page_size: PAGE as u64, root: 2, pages, transaction }
}

/// The first of `pages` is page 2, the root.
fn database(pages: &[Vec<u8>]) -> Database {
    let mut file = [2, 3].map(|transaction| meta(2 + pages.len() as u64, transaction).to_page()).concat();
    for page in pages {
        file.extend(page);
        file.resize(file.len().next_multiple_of(PAGE), 0);
    }
    let size = file.len() as u64;
    Database::open(Box::new(Cursor::new(file)), size).unwrap()
}

/// One entry with the key `k`, which the element says is `offset` bytes after itself.
fn leaf(id: u64, flags: u64, offset: usize, value: &[u8]) -> Vec<u8> {
    let mut page = header(id, LEAF, 1, 0);
    page.extend([flags as u32, offset as u32, 1, value.len() as u32].map(u32::to_le_bytes).as_flattened());
    page.resize(HEADER + offset.max(ELEMENT), 0);
    [&page[..], b"k", value].concat()
}

fn branch(id: u64, child: u64) -> Vec<u8> {
    [header(id, BRANCH, 1, 0), vec![0; 8], child.to_le_bytes().to_vec()].concat()
}

/// The values of the tree at page 2, or what is wrong with it.
fn values(pages: &[Vec<u8>]) -> Result<Vec<Vec<u8>>, String> {
    let (mut database, mut values) = (database(pages), Vec::new());
    let mut visited = database.nothing_visited();
    let note = |entry: Entry| {
        values.push(entry.value.to_vec());
        Ok::<_, Error>(())
    };
    database.for_each(&Bucket::Paged(2), &mut visited, note).map_err(|error| error.to_string())?;
    Ok(values)
}

#[test]
fn a_meta_page_counts_only_if_its_magic_its_page_size_and_its_checksum_are_sound() {
    assert_eq!(fnv(b"a"), 0xaf63_dc4c_8601_ec8c, "bbolt uses FNV-1a");
    assert_eq!([2, 3].map(|transaction| meta(3, transaction).to_page()[0]), [0, 1]);
    // The magic, the version, the page size and the sequence number.
    for (at, is_summed_again, is_sound) in
        [(0, true, false), (4, true, false), (8, true, false), (24, false, false), (24, true, true)]
    {
        let mut page = *meta(3, 2).to_page().first_chunk::<{ Meta::SIZE }>().unwrap();
        page[HEADER + at] ^= 1;
        if is_summed_again {
            let sum = fnv(&page[HEADER..HEADER + 56]);
            page[HEADER + 56..].copy_from_slice(&sum.to_le_bytes());
        }
        assert_eq!(Meta::parse(&page).is_some(), is_sound, "byte {at}");
    }
}

#[test]
fn an_entry_lies_after_the_elements_and_within_its_page() {
    let room = PAGE - HEADER - ELEMENT - 1;
    assert_eq!(values(&[leaf(2, 0, ELEMENT + 5, b"v")]), Ok(vec![b"v".to_vec()]));
    assert_eq!(values(&[leaf(2, 0, ELEMENT, &vec![7; room])]), Ok(vec![vec![7; room]]));
    for page in [leaf(2, 0, ELEMENT - 1, b"v"), leaf(2, 0, ELEMENT, &vec![7; room + 1])] {
        assert!(values(&[page]).unwrap_err().contains("out of place"));
    }
}

#[test]
fn a_tree_has_no_empty_part_and_stays_within_its_file_and_its_depth() {
    assert!(values(&[header(2, BRANCH, 0, 0)]).unwrap_err().contains("neither a leaf nor a branch"));
    assert!(values(&[header(2, LEAF, 0, 1)]).unwrap_err().contains("wrong header"));
    let last_key = database(&[branch(2, 3), header(3, LEAF, 0, 0)]).last_key(&Bucket::Paged(2));
    assert!(last_key.unwrap_err().to_string().contains("is empty"));

    let below = |branches: u64| {
        let chain = (2..2 + branches).map(|id| branch(id, id + 1));
        values(&chain.chain([leaf(2 + branches, 0, ELEMENT, b"v")]).collect::<Vec<_>>())
    };
    assert_eq!(below(40), Ok(vec![b"v".to_vec()]));
    assert!(below(41).unwrap_err().contains("too deep"));
}

#[test]
fn a_value_of_an_inline_bucket_is_found_again_at_its_offset() {
    let inline = [vec![0; BUCKET_HEADER], leaf(0, 0, ELEMENT, b"value")].concat();
    let mut database = database(&[leaf(2, IS_BUCKET, ELEMENT, &inline)]);
    let (bucket, mut visited) = (database.buckets().unwrap().remove(&b"k"[..]).unwrap(), database.nothing_visited());
    let (mut offset, mut value) = (0, [0; 5]);
    let note = |entry: Entry| {
        offset = entry.offset;
        Ok::<_, Error>(())
    };
    database.for_each(&bucket, &mut visited, note).unwrap();
    database.read_at(offset, &mut value).unwrap();
    assert_eq!(&value, b"value");
}

#[test]
fn leaves_and_branches_are_filled_to_their_last_byte() {
    // Each entry is the length of its key and that of its value.
    let pages = |entries: &[(usize, usize)]| {
        let mut file = Cursor::new(Vec::new());
        let mut writer = Writer::new(&mut file, PAGE as u64).unwrap();
        for (index, &(key, value)) in entries.iter().enumerate() {
            writer.put(format!("{index:0key$}").as_bytes(), &vec![0; value]).unwrap();
        }
        writer.end_bucket(b"b").and_then(|()| writer.finish()).unwrap();
        // Less the meta pages and the leaf of the buckets.
        file.into_inner().len() / PAGE - 3
    };
    assert_eq!([15, 16].map(|value| pages(&[(3, 441), (5, value)])), [1, 2 + 1]);
    assert_eq!([16, 18].map(|leaves| pages(&vec![(15, 450); leaves])), [16 + 1, 18 + 2 + 1]);
}

/// Only bbolt reads a branch's keys, to find a key without a walk.
#[test]
fn a_branch_has_the_first_key_of_each_child() {
    let mut file = Cursor::new(Vec::new());
    let mut writer = Writer::new(&mut file, PAGE as u64).unwrap();
    let keys = ["a", "bb", "ccc"].map(str::as_bytes);
    keys.iter().for_each(|key| writer.put(key, &[0; 450]).unwrap());
    writer.end_bucket(b"b").and_then(|()| writer.finish()).unwrap();
    let branch = &file.get_ref()[5 * PAGE..][..PAGE];
    let key = |index: usize| {
        let element = &branch[HEADER + index * ELEMENT..];
        let [offset, length] = [0, 4].map(|at| number(element, at, 4).unwrap() as usize);
        &element[offset..][..length]
    };
    assert_eq!([0, 1, 2].map(key), keys);
}
