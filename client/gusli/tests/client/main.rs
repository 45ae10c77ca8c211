//! The client against the server crate, in one process, and against local files.

mod control;
mod disk;
mod durability;
mod fixture;
mod io;
mod local;
mod reconnect;
mod stock_server;
