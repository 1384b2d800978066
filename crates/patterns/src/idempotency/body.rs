//! A response's body, of which the start may have been read.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use ferrybus_core::BoxError;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

/// The body of a response from [`Idempotency`](super::Idempotency).
pub struct ResponseBody<B> {
    start: Bytes,
    rest: Option<Pin<Box<B>>>,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> ResponseBody<B> {
    pub(super) fn whole(bytes: Bytes) -> Self {
        Self { start: bytes, rest: None }
    }

    pub(super) fn unread(body: B) -> Self {
        Self { start: Bytes::new(), rest: Some(Box::pin(body)) }
    }

    /// Reads to the end, unless the body passes the limit or the deadline first.
    pub(super) async fn read(body: B, limit: usize, deadline: Instant) -> Result<Self, BoxError> {
        let (mut body, mut start) = (Box::pin(body), BytesMut::new());
        while start.len() <= limit {
            match timeout_at(deadline, body.frame()).await {
                Ok(None) => return Ok(Self::whole(start.freeze())),
                Ok(Some(frame)) => {
                    start.extend_from_slice(
                        &frame.map_err(Into::into)?.into_data().unwrap_or_default(),
                    );
                }
                Err(_) => break,
            }
        }
        Ok(Self { start: start.freeze(), rest: Some(body) })
    }

    /// All of it, if it has been read to its end.
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        self.rest.is_none().then_some(&self.start)
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        match &mut self.rest {
            Some(rest) => rest.as_mut().poll_frame(cx).map_err(Into::into),
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let (mut hint, read) = (SizeHint::new(), self.start.len() as u64);
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
