//! Applies a JSON config by calling the target's own RPC server, as SPDK's loader does. Unlike that one, it names the
//! entry that failed, and behaves alike on every version of SPDK.

mod apply;
mod failure;
mod rpc_client;

pub use apply::Loader;
