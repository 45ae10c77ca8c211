//! Just enough HTTP for a scraper: one request on each connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use futures_util::FutureExt;
use kantele_runtime::{Async, Direction, StopToken, spawn, timeout};

use super::exposition;
use crate::spdk::AppThread;
use crate::subsystems::{inspect, s3::S3};
use crate::vitals::Vitals;

/// Further ones wait in the kernel's backlog.
const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 8 << 10;
/// For the request to arrive, for an RPC that is in the way, and for the response to leave.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(app: AppThread, listener: Async<TcpListener>, stop: StopToken) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let accept = async || (places.acquire_arc().await, listener.accept(TcpListener::accept).await.0);
    while let Some((place, stream)) = stop.or_stop(accept()).await {
        let stop = stop.clone();
        spawn(async move { drop((stop.or_stop(answer(app, stream)).await, place)) }).detach();
    }
}

async fn read_head(stream: &Async<TcpStream>) -> io::Result<String> {
    let (mut head, mut filled) = (vec![0; HEAD_BYTES_MAX], 0);
    while !head[..filled].windows(3).any(|end| end == b"\n\r\n") {
        match stream
            .io(Direction::Read, |mut stream| stream.read(&mut head[filled..]))
            .await?
        {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(String::from_utf8_lossy(&head[..filled]).into_owned())
}

/// Sick bdevs are named even while a management call is waiting for one of them.
async fn health() -> anyhow::Result<()> {
    let mut complaints: Vec<_> = Vitals::all().iter().filter_map(|vitals| vitals.complaint()).collect();
    let of_store = inspect(async |s3: &S3| s3.health());
    if complaints.is_empty() {
        return of_store.await?;
    } else if let Some(Ok(Err(cause))) = of_store.now_or_never() {
        complaints.push(format!("{cause:#}"));
    }
    anyhow::bail!(complaints.join("\n"))
}

async fn route(app: AppThread, method: &str, path: &str) -> anyhow::Result<(&'static str, String)> {
    Ok(match (method, path) {
        ("GET" | "HEAD", "/metrics") => ("200 OK", exposition::gather(app).await?),
        ("GET" | "HEAD", "/health") => health().await.map(|()| ("200 OK", "ok\n".into()))?,
        ("GET" | "HEAD", _) => ("404 Not Found", "there are /metrics and /health\n".into()),
        _ => ("405 Method Not Allowed", "only GET and HEAD are allowed\n".into()),
    })
}

async fn answer(app: AppThread, stream: TcpStream) -> anyhow::Result<()> {
    let stream = Async::new(stream)?;
    let head = timeout(STEP_TIMEOUT, read_head(&stream)).await??;
    let mut words = head.split([' ', '?']);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let routed = timeout(STEP_TIMEOUT, route(app, method, path)).await;
    let routed = routed.unwrap_or_else(|_| Err(anyhow::anyhow!("a management call has been running for long")));
    let (status, body) = routed.unwrap_or_else(|cause| ("503 Service Unavailable", format!("{cause:#}\n")));
    let response = format!(
        "HTTP/1.1 {status}\r\ncontent-type: text/plain; version=0.0.4; charset=utf-8\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body }
    );
    let mut rest = response.as_bytes();
    timeout(STEP_TIMEOUT, async {
        while !rest.is_empty() {
            rest = &rest[stream.io(Direction::Write, |mut stream| stream.write(rest)).await?..];
        }
        Ok(())
    })
    .await?
}
