//! Responses, and their bodies.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Buf;
use futures_util::future::{Either, select};
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use http::{HeaderName, HeaderValue, StatusCode};
use hyper::body::{Frame, SizeHint};
use kantele_runtime::{BufferPool, Device};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Chunk, Content, Error, LocalStore, Reader};

use super::Connection;
use crate::budget::{Budget, Charge};
use crate::protocol::error::S3Error;
use crate::protocol::xml::Xml;

const HEADERS_USUAL: usize = 12;

pub enum Data {
    Text(std::io::Cursor<String>, Option<Charge>),
    Stored(Chunk),
}

impl Buf for Data {
    fn remaining(&self) -> usize {
        self.chunk().len()
    }

    fn chunk(&self) -> &[u8] {
        match self {
            Self::Text(text, _) => text.chunk(),
            Self::Stored(chunk) => chunk,
        }
    }

    fn advance(&mut self, count: usize) {
        match self {
            Self::Text(text, _) => text.advance(count),
            Self::Stored(chunk) => chunk.range.start += count,
        }
    }
}

#[derive(Default)]
pub struct ResponseBody {
    remaining: u64,
    first: Option<Data>,
    rest: Option<LocalBoxStream<'static, Result<Chunk, Error>>>,
}

impl hyper::body::Body for ResponseBody {
    type Data = Data;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Data>, Error>>> {
        let data = match (self.first.take(), &mut self.rest) {
            (Some(first), _) => Some(first),
            (None, Some(rest)) => std::task::ready!(rest.poll_next_unpin(context)?).map(Data::Stored),
            (None, None) => None,
        };
        self.remaining -= data.as_ref().map_or(0, Buf::remaining) as u64;
        Poll::Ready(data.map(|data| Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining)
    }
}

struct Download<D: Device> {
    reader: Reader<D>,
    pool: BufferPool,
    connection: Rc<Connection>,
}

impl<D: Device> Download<D> {
    /// It holds no buffer while the connection has a backlog. When memory is short it reads a chunk at a time, which
    /// keeps that backlog small.
    async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        let (reader, pool, connection) = (&mut self.reader, &self.pool, &self.connection);
        // The stream, which is in this same task, wakes it.
        let backlog_is = |wanted| {
            std::future::poll_fn(move |_| {
                if connection.has_backlog.get() == wanted {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
        };
        loop {
            reader.limit_reads(if pool.is_short() || connection.budget.is_tight() {
                CHUNK_BYTES
            } else {
                usize::MAX
            });
            if let Either::Right((chunk, _)) = select(backlog_is(true), pin!(reader.next())).await {
                return chunk;
            }
            reader.release_buffers();
            backlog_is(false).await;
        }
    }
}

pub struct Response(pub http::Response<ResponseBody>);

impl Response {
    pub fn new(status: StatusCode) -> Self {
        let mut response = http::Response::new(ResponseBody::default());
        response.headers_mut().reserve(HEADERS_USUAL);
        *response.status_mut() = status;
        Self(response)
    }

    pub fn ok() -> Self {
        Self::new(StatusCode::OK)
    }

    pub fn no_content() -> Self {
        Self::new(StatusCode::NO_CONTENT)
    }

    pub fn xml(document: &mut Xml) -> Self {
        let (text, mut this) = (document.finish(), Self::ok().with("content-type", "application/xml"));
        *this.0.body_mut() = ResponseBody {
            remaining: text.len() as u64,
            first: Some(Data::Text(std::io::Cursor::new(text), None)),
            rest: None,
        };
        this
    }

    pub fn error(error: &S3Error, request_id: &str) -> Self {
        let mut document = Xml::new("Error");
        document
            .field("Code", format_args!("{:?}", error.code))
            .field("Message", &error.message)
            .field("RequestId", request_id);
        let mut this = Self::xml(
            error
                .detail
                .iter()
                .fold(&mut document, |xml, (name, value)| xml.field(name, value)),
        );
        *this.0.status_mut() = error.code.status();
        error
            .header
            .iter()
            .fold(this, |this, (name, value)| this.with(name, value))
    }

    /// For values of our own making.
    pub fn with(mut self, name: &'static str, value: impl Display) -> Self {
        let mut text = String::with_capacity(40);
        write!(text, "{value}").expect("a string takes anything");
        let value = HeaderValue::try_from(text).expect("it has no control characters");
        self.0.headers_mut().insert(HeaderName::from_static(name), value);
        self
    }

    pub fn with_optional(self, name: &'static str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |this, value| this.with(name, value))
    }

    /// A large document stays in memory until its client has read it.
    pub fn charged(mut self, budget: &Arc<Budget>) -> Result<Self, S3Error> {
        if let Some(Data::Text(text, charge)) = &mut self.0.body_mut().first
            && text.get_ref().len() > CHUNK_BYTES
        {
            *charge = Some(
                budget
                    .charge(text.get_ref().capacity())
                    .ok_or_else(S3Error::over_budget)?,
            );
        }
        Ok(self)
    }

    /// Reads the start at once, so that damage there is an error response. Damage further on can only cut the body short.
    pub async fn with_content<D: Device>(
        mut self,
        store: &LocalStore<D>,
        content: Content,
        range: Range<u64>,
        connection: Rc<Connection>,
    ) -> Result<Self, Error> {
        let remaining = range.end - range.start;
        let mut download = Download {
            reader: store.reader(content, range),
            pool: store.pool().clone(),
            connection,
        };
        let first = download.next().await?.map(Data::Stored);
        if first.as_ref().map_or(0, Buf::remaining) as u64 == remaining {
            *self.0.body_mut() = ResponseBody {
                remaining,
                first,
                rest: None,
            };
            return Ok(self);
        }
        let rest = stream::try_unfold(download, async |mut download| {
            let chunk = download
                .next()
                .await
                .inspect_err(|error| log::error!("a download was cut short: {error}"))?;
            Ok(chunk.map(|chunk| (chunk, download)))
        });
        *self.0.body_mut() = ResponseBody {
            remaining,
            first,
            rest: Some(rest.boxed_local()),
        };
        Ok(self)
    }
}
