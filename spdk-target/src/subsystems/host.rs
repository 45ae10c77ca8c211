//! How this process makes itself known as a store's owner.

use std::any::Any;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;

use s3_gateway::{Host, Process};

/// A name in the abstract socket namespace, which needs no shared folder and goes with its process.
fn lock_store(id: [u8; 16]) -> Option<Box<dyn Any>> {
    let address = SocketAddr::from_abstract_name(format!("kantele-store-{}", hex::encode(id))).ok()?;
    Some(Box::new(UnixDatagram::bind_addr(&address).ok()?))
}

/// Such a name is seen in one network namespace of one boot of one machine.
fn lock_scope() -> Option<[u8; 24]> {
    let boot = hex::decode(
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()?
            .trim()
            .replace('-', ""),
    );
    let namespace = std::fs::metadata("/proc/self/ns/net").ok()?.ino();
    [boot.ok()?, namespace.to_le_bytes().into()].concat().try_into().ok()
}

pub fn this_process(on_trouble: impl Fn() + 'static) -> Host {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Host {
        process: Process {
            host: machine,
            id: std::process::id(),
        },
        lock: Box::new(lock_store),
        lock_scope: lock_scope(),
        on_trouble: Rc::new(on_trouble),
    }
}
