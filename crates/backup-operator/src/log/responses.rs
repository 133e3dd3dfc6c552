//! Reads the responses of a watch one field at a time.
//!
//! One response may hold a thousand revisions, or the deletion of every key. etcd can split it, but takes a time that
//! grows with the square of its events to do so.

use std::io;

use bytes::Bytes;
use etcd_client::proto::PbWatchResponse;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use prost::Message;
use quorate_core::etcd;
use tokio::io::{AsyncReadExt, Take};
use tokio_util::io::StreamReader;

use super::connection::Events;

const LONGEST_VARINT: usize = 10;

pub(super) struct Responses {
    /// Its limit is what is left of the response.
    input: Take<StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>>,
    is_in_response: bool,
}

/// A field whose content has yet to be read. Each event is one.
pub(super) struct Field {
    head: Vec<u8>,
    pub size: usize,
}

impl Responses {
    pub fn of(events: Events) -> Self {
        Self { input: StreamReader::new(events.map_err(io::Error::other).boxed()).take(0), is_in_response: false }
    }

    /// `None` at the end of each response.
    pub async fn next(&mut self) -> Result<Option<Field>, etcd::Error> {
        if !self.is_in_response {
            // gRPC puts a flag for compression, which was not asked for, and the length before each message.
            let input = self.input.get_mut();
            if input.read_u8().await.map_err(failed)? != 0 {
                return Err(malformed("it is compressed"));
            }
            let length = input.read_u32().await.map_err(failed)?;
            self.input.set_limit(length.into());
        }
        self.is_in_response = self.input.limit() > 0;
        if !self.is_in_response {
            return Ok(None);
        }
        let mut head = Vec::new();
        let size = match self.varint(&mut head).await? & 7 {
            0 => self.varint(&mut head).await.map(|_| 0)?,
            1 => 8,
            2 => self.varint(&mut head).await?,
            5 => 4,
            _ => return Err(malformed("a field has an unknown wire type")),
        };
        if size > self.input.limit() {
            return Err(malformed("a field is longer than the response"));
        }
        Ok(Some(Field { head, size: size as usize }))
    }

    /// Adds the field to `response`.
    pub async fn read(&mut self, field: Field, response: &mut PbWatchResponse) -> Result<(), etcd::Error> {
        let (start, mut bytes) = (field.head.len(), field.head);
        bytes.resize(start + field.size, 0);
        self.input.read_exact(&mut bytes[start..]).await.map_err(failed)?;
        response.merge(Bytes::from(bytes)).map_err(malformed)
    }

    /// Also appends its bytes to `head`.
    async fn varint(&mut self, head: &mut Vec<u8>) -> Result<u64, etcd::Error> {
        let start = head.len();
        for _ in 0..LONGEST_VARINT {
            let byte = self.input.read_u8().await.map_err(failed)?;
            head.push(byte);
            if byte < 0x80 {
                break;
            }
        }
        prost::encoding::decode_varint(&mut &head[start..]).map_err(malformed)
    }
}

fn failed(error: io::Error) -> etcd::Error {
    error.downcast().unwrap_or_else(|_| etcd::Error::Failed("etcd closed the watch".to_owned()))
}

fn malformed(cause: impl std::fmt::Display) -> etcd::Error {
    etcd::Error::Failed(format!("a response of the watch cannot be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use etcd_client::proto::{PbEvent, PbKeyValue, PbResponseHeader};
    use futures::{FutureExt, stream};
    use quorate_fuzz::{Allowance, fuzz};

    use super::*;

    fn first_response(wire: &[u8], chunk: usize) -> Result<PbWatchResponse, etcd::Error> {
        let chunks: Vec<_> = wire.chunks(chunk).map(|chunk| Ok(Bytes::copy_from_slice(chunk))).collect();
        let (mut responses, mut response) = (Responses::of(stream::iter(chunks).boxed()), PbWatchResponse::default());
        let read = async {
            // The collector, too, refuses a field that is too large.
            while let Some(field) = responses.next().await?.filter(|field| field.size < 4096) {
                responses.read(field, &mut response).await?;
            }
            Ok(())
        };
        read.now_or_never().unwrap().map(|()| response)
    }

    #[test]
    fn a_response_is_read_however_it_arrives_and_survives_a_fuzzer() {
        let pair = PbKeyValue { key: "k".into(), value: vec![7; 300], mod_revision: 1 << 40, ..Default::default() };
        let sent = PbWatchResponse {
            header: Some(PbResponseHeader { cluster_id: u64::MAX, ..Default::default() }),
            watch_id: -1,
            fragment: true,
            events: vec![PbEvent { kv: Some(pair), ..Default::default() }; 2],
            ..Default::default()
        };
        let wire = [&[0][..], &(sent.encoded_len() as u32).to_be_bytes(), &sent.encode_to_vec()].concat();
        for chunk in [1, 7, wire.len()] {
            assert_eq!(first_response(&wire, chunk).as_ref(), Ok(&sent));
        }
        assert!((0..wire.len()).all(|cut| first_response(&wire[..cut], 64).is_err()));
        // Two bytes can be an event.
        let allowance = Allowance { per_input_byte: 2 * size_of::<PbEvent>() as u64, ..Allowance::USUAL };
        fuzz(&[wire], allowance, |wire| first_response(wire, 64).is_ok());
    }
}
