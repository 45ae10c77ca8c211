//! Users as flat tables, and changes to such tables. The state file and a cluster both keep them in this form.

mod entries;
mod overrides;

pub use entries::{KeyEntry, UserEntry, UserTables};
pub use overrides::{Overrides, Table, overlay, prune, record};
