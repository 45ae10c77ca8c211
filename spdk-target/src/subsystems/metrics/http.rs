//! HTTP for a scraper: one request on each connection.
//!
//! Invariants:
//! - A connection has three steps, each with its own time limit: the request arrives, is answered, and the answer leaves.
//!   So no client keeps its place among the `CONNECTIONS_MAX` for long.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::{TcpListener, TcpStream};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use futures_channel::oneshot;
use futures_util::future::select;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use kantele_runtime::{Async, HyperStream, HyperTimer, StopToken, TimedOut, sleep, spawn, timeout};

use super::{exposition, health};
use crate::spdk::AppThread;

/// Further connections wait in the kernel's backlog.
const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 8 << 10;
/// As many as fit into a head, so that only its size is a limit.
const HEADERS_MAX: usize = HEAD_BYTES_MAX / "a:\r\n".len();
/// For the request to arrive, for an RPC that is in the way, and for the response to leave.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Accepts and serves connections until it is asked to stop.
pub async fn serve(app: AppThread, listener: Async<Arc<TcpListener>>, stop: StopToken) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    loop {
        let Some(place) = stop.or_stop(places.acquire_arc()).await else {
            return;
        };
        let Some((stream, _peer)) = stop.or_stop(listener.accept(|socket| socket.accept())).await else {
            return;
        };
        let stop = stop.clone();
        spawn(async move {
            stop.or_stop(serve_connection(app, stream)).await;
            drop(place);
        })
        .detach();
    }
}

/// Errors here are the client's doing, and there is nobody to tell.
async fn serve_connection(app: AppThread, stream: TcpStream) {
    let Ok(stream) = HyperStream::new(stream) else { return };

    // hyper has no limit on the time for a response to leave. Ours starts when the service drops this sender.
    let (unanswered, answered) = oneshot::channel::<()>();
    let unanswered = &Cell::new(Some(unanswered));
    let sending_is_overdue = async {
        let _closed = answered.await;
        sleep(STEP_TIMEOUT).await;
    };

    let service = service_fn(|request: Request<Incoming>| async move {
        let response = respond(app, &request).await;
        unanswered.set(None);
        Ok::<_, Infallible>(response)
    });
    let connection = http1::Builder::new()
        .timer(HyperTimer)
        .header_read_timeout(STEP_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX)
        .max_headers(HEADERS_MAX)
        .keep_alive(false)
        // A probe in a shell script often closes its side as soon as it has asked.
        .half_close(true)
        .auto_date_header(false)
        .serve_connection(stream, service);
    select(pin!(connection), pin!(sending_is_overdue)).await;
}

/// The response to a request. hyper leaves out its body if the request is a HEAD.
async fn respond(app: AppThread, request: &Request<Incoming>) -> Response<String> {
    if request.method() != Method::GET && request.method() != Method::HEAD {
        return plain_text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are allowed\n");
    }
    match timeout(STEP_TIMEOUT, route(app, request.uri().path())).await {
        Ok(Ok(response)) => response,
        Ok(Err(cause)) => plain_text(StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}\n")),
        Err(TimedOut) => plain_text(
            StatusCode::SERVICE_UNAVAILABLE,
            "a management call has been running for long\n",
        ),
    }
}

async fn route(app: AppThread, path: &str) -> anyhow::Result<Response<String>> {
    match path {
        "/metrics" => {
            let page = exposition::gather(app).await?;
            Ok(plain_text(StatusCode::OK, page))
        }
        "/health" => {
            let mut text = String::from("ok\n");
            for warning in health::check().await? {
                text += &format!("warning: {warning}\n");
            }
            Ok(plain_text(StatusCode::OK, text))
        }
        _ => Ok(plain_text(StatusCode::NOT_FOUND, "there are /metrics and /health\n")),
    }
}

fn plain_text(status: StatusCode, body: impl Into<String>) -> Response<String> {
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, PROMETHEUS_TEXT)
        .header(CONNECTION, "close")
        .body(body.into())
        .expect("the headers are constants")
}
