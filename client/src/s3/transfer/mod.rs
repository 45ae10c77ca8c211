//! Moving whole objects. A transfer is cut into parts, each part is one request, and several parts run at once.
//!
//! `upload` and `download` cut a `payload` into parts, and run them in `parallel`. A part that the route cannot reach
//! passes through `staging` memory. `put_part` and `get_part` make one request: they `offer` the part's window to the
//! server, and use an HTTP body if that is declined. `tokens` has the life of such a request, which batches share.

mod digest;
mod download;
mod get_part;
mod multipart;
mod object;
mod offer;
mod parallel;
mod payload;
mod put_part;
mod report;
mod staging;
mod tokens;
mod upload;

pub use digest::{digest, scope_of_check, unchecked_bytes};
pub use download::download;
pub use multipart::Multipart;
pub use object::ObjectCall;
pub use parallel::run_parts;
pub use payload::{DownloadSink, UploadSource};
pub use put_part::{StoredPart, UploadChecksum};
pub use report::Report;
pub use staging::StagingPool;
pub use tokens::{Attempt, Delivery, exchange};
pub use upload::{send_part, upload};
