//! A request's body, whose start can be read before the server is sent any of it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};

use super::limits::Paced;
use super::overrides::Form;

/// A body of a known length up to this may be held whole. Any other streams.
const MAX_HELD: u64 = 64 * 1024;
const OVERRIDE: &str = "with a form field such as _method, or a part's header that could hide one, the server could take it for another request";

type Error = Box<dyn std::error::Error + Send + Sync>;

pub struct Outgoing {
    /// What was read ahead, and has yet to be sent.
    start: Vec<u8>,
    rest: Option<Paced>,
    form: Option<Form>,
}

impl From<Incoming> for Outgoing {
    fn from(body: Incoming) -> Self {
        Self { start: Vec::new(), rest: Some(body.into()), form: None }
    }
}

impl Outgoing {
    /// At least the first `length` bytes, if it has as many, and whether they are all of it.
    pub async fn read_ahead(&mut self, length: usize) -> hyper::Result<(&[u8], bool)> {
        while let Some(rest) = self.rest.as_mut().filter(|rest| !rest.is_end_stream()) {
            if self.start.len() >= length {
                return Ok((&self.start, false));
            }
            match rest.frame().await.transpose()? {
                Some(frame) => self.start.extend(frame.data_ref().map_or(&[][..], |data| data)),
                None => break,
            }
        }
        self.rest = None;
        Ok((&self.start, true))
    }

    /// All of it, if it is short.
    async fn whole(&mut self) -> hyper::Result<Option<&[u8]>> {
        if self.size_hint().upper().is_none_or(|length| length > MAX_HELD) {
            return Ok(None);
        }
        self.read_ahead(usize::MAX).await.map(|(whole, _)| Some(whole))
    }

    /// A copy to send again, if it is short.
    pub async fn copy(&mut self) -> hyper::Result<Option<Self>> {
        Ok(self.whole().await?.map(|whole| Self { start: whole.to_vec(), rest: None, form: None }))
    }

    /// Fails if a short form names another method. A long one breaks off before the server has that field.
    pub async fn watch(&mut self, mut form: Form) -> Result<(), Error> {
        match self.whole().await? {
            Some(whole) if form.has_override(whole) => return Err(OVERRIDE.into()),
            Some(_) => {}
            None => self.form = Some(form),
        }
        Ok(())
    }

    /// Reads it to its end, and keeps none of it.
    pub async fn discard(&mut self) {
        while let Some(Ok(_)) = self.frame().await {}
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { start, rest, form } = &mut *self;
        let frame = match rest {
            _ if !start.is_empty() => Some(Frame::data(std::mem::take(start).into())),
            Some(rest) => ready!(Pin::new(rest).poll_frame(context)).transpose()?,
            None => None,
        };
        let data = frame.as_ref().and_then(Frame::data_ref);
        if form.as_mut().zip(data).is_some_and(|(form, data)| form.has_override(data)) {
            return Poll::Ready(Some(Err(OVERRIDE.into())));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.as_ref().is_none_or(Paced::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.start.len() as u64))
    }
}
