//! Passing a client's request to a shard's owner as it came, and the owner's answer back.
//!
//! With a token only the head travels, since the owner moves the payload straight to or from the client.
//!
//! Invariants:
//! - A request that may have a token gets the owner's answer, or none at all.

use futures_util::stream;
use http::{HeaderName, HeaderValue};
use hyper::body::Incoming;
use kantele_placement::names::FORWARDED_HEADER;

use crate::cluster::{Link, Neighbours, ReplyBody, Stamp};
use crate::http::{BodyPiece, CutShort, OutboundBody, Response, ResponseBody};
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::transport::window::Failure;

const FORWARDED: HeaderName = HeaderName::from_static(FORWARDED_HEADER);

pub async fn forward(
    neighbours: Neighbours<'_>,
    link: Link,
    stamp: &Stamp,
    request: &Request,
    body: Incoming,
) -> Result<Response, Failure> {
    let mut outbound = http::Request::new(OutboundBody::Left(body));
    outbound.method_mut().clone_from(&request.method);
    outbound.uri_mut().clone_from(&request.uri);
    outbound.headers_mut().clone_from(&request.headers);
    let (head, body) = match neighbours.send(link, stamp, &request.bucket, outbound).await {
        Ok(answer) => answer,
        Err(error) if may_have_token(request) => return Err(Failure::Unanswerable(error)),
        Err(error) => return Err(error.into()),
    };
    let response = Response::relayed(head, relay(body).await?);
    Ok(response.with_value(FORWARDED, const { HeaderValue::from_static("true") }))
}

/// Every header that carries a token has `rdma` in its name, and a presigned URL has it as a parameter. A batch has its
/// tokens in its body.
fn may_have_token(request: &Request) -> bool {
    let headers = request.headers.keys().map(HeaderName::as_str);
    let parameters = request.query.iter().map(|(name, _)| name.as_str());
    let mut names = headers.chain(parameters).map(str::to_ascii_lowercase);
    names.any(|name| name.contains("rdma") || name == kantele_batch::names::KIND)
}

async fn relay(mut body: ReplyBody) -> Result<ResponseBody> {
    let bytes = body.remaining();
    let Some(first) = body.next(usize::MAX).await? else {
        return Ok(ResponseBody::default());
    };
    if body.remaining() == 0 {
        return Ok(ResponseBody::whole(BodyPiece::Relayed(first)));
    }
    let rest = stream::try_unfold(body, async |mut body| match body.next(usize::MAX).await {
        Ok(data) => Ok(data.map(|data| (BodyPiece::Relayed(data), body))),
        Err(_) => Err(CutShort),
    });
    Ok(ResponseBody::streamed(bytes, BodyPiece::Relayed(first), rest))
}
