//! An open connection, whose TLS errors are sentences.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
};

use hyper_util::client::legacy::connect::{Connected, Connection};
use openssl::ssl;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{tls::Tls, verify::reason};

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// Why the server turned down the client's certificate on the latest connection, if it did.
#[derive(Clone, Default)]
pub(crate) struct Rejection(Arc<Mutex<Option<String>>>);

impl Rejection {
    pub fn set(&self, sentence: Option<String>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = sentence;
    }

    pub fn get(&self) -> Option<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub struct Stream {
    pub(crate) io: Box<dyn Io>,
    pub(crate) server: String,
    /// Set if the stream is encrypted.
    pub(crate) tls: Option<(Arc<Tls>, Rejection)>,
    /// Whether it leads to a proxy that passes plain requests on.
    pub(crate) is_forwarded: bool,
    /// Whether the server has sent anything since the handshake.
    pub(crate) has_answered: bool,
}

impl Stream {
    /// In TLS 1.3 the server judges the client's certificate after the client's handshake has ended.
    fn explain(&self, error: io::Error) -> io::Error {
        if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe) {
            self.note_hang_up();
        }
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<ssl::Error>());
        let (Some(cause), Some((tls, rejection))) = (cause, &self.tls) else { return error };
        if let Some(sentence) = tls.rejection(cause, &self.server) {
            rejection.set(Some(sentence.clone()));
            return io::Error::other(sentence);
        }
        match cause.ssl_error().map(reason).as_deref() {
            None | Some("unexpected eof while reading") => {
                self.note_hang_up();
                io::Error::new(io::ErrorKind::UnexpectedEof, format!("{} closed the connection", self.server))
            }
            Some(reason) => io::Error::other(format!("TLS with {} failed: {reason}", self.server)),
        }
    }

    /// The reset that follows an alert can destroy it.
    fn note_hang_up(&self) {
        if let Some((tls, rejection)) = &self.tls
            && tls.identity.is_some()
            && !self.has_answered
            && rejection.get().is_none()
        {
            let (server, certificate) = (&self.server, tls.own_certificate());
            rejection
                .set(Some(format!("{server} hung up after the TLS handshake, and may have refused {certificate}")));
        }
    }

    /// A server that sends an alert also hangs up, so a write can fail before the alert has been read.
    fn explain_write(&mut self, error: io::Error, cx: &mut Context<'_>) -> io::Error {
        let Some(rejection) = self.tls.as_ref().map(|(_, rejection)| rejection.clone()) else { return error };
        let _ = Pin::new(&mut *self).poll_read(cx, &mut ReadBuf::new(&mut [0]));
        let error = self.explain(error);
        rejection.get().map_or(error, io::Error::other)
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.io).poll_read(cx, buffer);
        self.has_answered |= buffer.filled().len() > before;
        if matches!(read, Poll::Ready(Ok(()))) {
            self.note_hang_up();
        }
        read.map_err(|error| self.explain(error))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes).map_err(|error| self.explain_write(error, cx))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, slices).map_err(|error| self.explain_write(error, cx))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx).map_err(|error| self.explain(error))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx).map_err(|error| self.explain(error))
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarded)
    }
}
