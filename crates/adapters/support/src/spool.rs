//! Dead letters in a temporary file that has no name, so that a scan's memory does not follow their size.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::Bytes;
use ferrybus_core::{Error, ErrorKind, Headers, Message, Result};
use tokio::io::{AsyncWriteExt, BufWriter};

/// The file.
pub struct Spool {
    file: BufWriter<tokio::fs::File>,
    length: u64,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("cannot keep dead letters in a temporary file: {cause}"))
}

impl Spool {
    /// An empty one.
    pub fn new() -> Result<Self> {
        let file = tempfile::tempfile().map_err(failed)?.into();
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), length: 0 })
    }

    /// Stores a message and its failure record, and gives their place. Every `push` comes before any `read`.
    pub async fn push(&mut self, message: &Message, failure: &[u8]) -> Result<Range<u64>> {
        let [key, payload] =
            [message.key(), message.payload()].map(|part| part.map(|bytes| &bytes[..]));
        let headers = Some(message.headers().as_packed());
        let entry =
            Headers::from_iter([("k", key), ("h", headers), ("p", payload), ("f", Some(failure))]);
        self.file.write_all(entry.as_packed()).await.map_err(failed)?;
        let start = self.length;
        self.length += entry.as_packed().len() as u64;
        Ok(start..self.length)
    }

    /// Reads what was stored at these places.
    pub async fn read(&mut self, places: Vec<Range<u64>>) -> Result<Vec<(Message, Vec<u8>)>> {
        self.file.flush().await.map_err(failed)?;
        let mut file = self.file.get_ref().try_clone().await.map_err(failed)?.into_std().await;
        let reading = move || {
            places.into_iter().map(|place| read_entry(&mut file, place)).collect::<io::Result<_>>()
        };
        tokio::task::spawn_blocking(reading).await.map_err(failed)?.map_err(failed)
    }
}

fn read_entry(file: &mut File, place: Range<u64>) -> io::Result<(Message, Vec<u8>)> {
    let mut packed = vec![0; (place.end - place.start) as usize];
    file.seek(SeekFrom::Start(place.start))?;
    file.read_exact(&mut packed)?;
    let entry = Headers::from_packed(packed).map_err(io::Error::other)?;
    let [key, payload] = ["k", "p"].map(|part| entry.get(part).map(Bytes::copy_from_slice));
    let [headers, failure] = ["h", "f"].map(|part| entry.get(part).unwrap_or_default().to_vec());
    Ok((
        Message::from_parts(key, Headers::from_packed(headers).map_err(io::Error::other)?, payload),
        failure,
    ))
}
