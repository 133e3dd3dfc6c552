//! An object's bytes as the store holds them.

use bytes::Bytes;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};

use crate::{
    Archive, Error,
    fetch::{Progress, fetch},
};

impl Archive {
    /// Copies the object at this path into `sink`, neither [decoded](crate::decoded) nor checked.
    pub async fn copy(&self, mut sink: impl AsyncWrite + Unpin, progress: Progress<'_>) -> Result<(), Error> {
        let (sender, mut chunks) = mpsc::channel::<Bytes>(4);
        let write = async {
            while let Some(chunk) = chunks.recv().await {
                sink.write_all(&chunk).await.map_err(Error::Write)?;
            }
            sink.flush().await.map_err(Error::Write)
        };
        tokio::try_join!(fetch(&self.store, self.location.object()?, sender, progress), write).map(drop)
    }
}
