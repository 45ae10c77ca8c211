//! The heap memory that all connections together may hold: `connection_memory_mib`.
//!
//! `ledger` has the rules for who gets how much. `charges` shares the ledger between threads, and hands out guards.

mod charges;
mod ledger;

pub use charges::{Budget, Charge, Hold, OverBudget};
pub use ledger::Client;
