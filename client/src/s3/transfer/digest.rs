//! Comparing a download by RDMA with the server's digest of what it sent.

use kantele_token::receipt::{Receipt, Scope};

use crate::s3::config::DownloadCheck;
use crate::s3::error::Error;
use crate::s3::limits::to_usize;
use crate::s3::memory::Span;
use crate::s3::transport::{PayloadRoute, ServerLink};

/// GPU memory is hashed through a copy of this size.
const GPU_SLICE_BYTES: usize = 1 << 20;

/// How much of a download is compared. Only one by RDMA is.
pub fn scope_of_check(link: &ServerLink, is_to_gpu: bool) -> Option<Scope> {
    if !matches!(link.route, PayloadRoute::Rdma(_)) {
        return None;
    }
    match link.config.download_check {
        DownloadCheck::Auto if is_to_gpu => Some(Scope::Ends),
        DownloadCheck::Auto | DownloadCheck::All => Some(Scope::All),
        DownloadCheck::Ends => Some(Scope::Ends),
        DownloadCheck::Off => None,
    }
}

/// How many of a download's bytes came by RDMA, and have not been compared in this scope.
pub fn unchecked_bytes(link: &ServerLink, compared: Option<Scope>, bytes: u64) -> u64 {
    if !matches!(link.route, PayloadRoute::Rdma(_)) {
        return 0;
    }
    let hashed = compared.into_iter().flat_map(|scope| scope.spans(bytes));
    bytes - hashed.map(|span| span.end - span.start).sum::<u64>()
}

/// The digest of the first `bytes` of some windows, one after the other, as they are in memory now.
pub fn digest(windows: &[&Span<'_>], scope: Scope, bytes: u64) -> Result<String, Error> {
    let mut receipt = Receipt::new(scope, bytes);
    let mut start = 0;
    for window in windows {
        let end = start + window.len() as u64;
        if let Some(on_host) = window.on_host()? {
            receipt.add(start, on_host);
        } else {
            let mut copy = Vec::new();
            for hashed in scope.spans(bytes) {
                let hashed = hashed.start.max(start)..hashed.end.min(end);
                for offset in hashed.clone().step_by(GPU_SLICE_BYTES) {
                    copy.resize(to_usize(hashed.end - offset).min(GPU_SLICE_BYTES), 0);
                    window.read(to_usize(offset - start), &mut copy)?;
                    receipt.add(offset, &copy);
                }
            }
        }
        start = end;
    }
    Ok(receipt.finish())
}
