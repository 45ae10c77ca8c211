//! `top`: a live view of a target, through its RPC socket. Two samples make a view, which a screen shows.

mod command;
mod sample;
mod screen;
mod view;

pub use command::{TopArguments, run};
