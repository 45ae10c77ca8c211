//! Moving whole objects. A transfer is cut into parts, each part is one request, and several parts run at once.
//!
//! `upload` and `download` cut a `payload` into parts, and run them in `parallel`. A part that the route cannot reach
//! passes through `staging` memory. `put_part` and `get_part` make one request: they `offer` the part's window to the
//! server, and use an HTTP body if that is declined.

mod download;
mod get_part;
mod object;
mod offer;
mod parallel;
mod payload;
mod put_part;
mod report;
mod staging;
mod upload;

pub use download::download;
pub use object::ObjectCall;
pub use payload::{DownloadSink, UploadSource};
pub use report::Report;
pub use staging::StagingPool;
pub use upload::upload;
