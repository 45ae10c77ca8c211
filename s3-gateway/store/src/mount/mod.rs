//! Finding a store on its devices, reading it, and making it ready for writes.

mod load;
mod mirror;
mod options;
mod settle;
mod survey;

pub use load::{Loaded, require_equal_legs};
pub use options::{Mode, Options};
pub use survey::{Survey, identify, store_id_on};
