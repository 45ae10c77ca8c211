//! How this process makes itself known as a store's owner.

use std::any::Any;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;

use s3_gateway::{Host, Process};

/// Describes this process to a store. The store calls `on_trouble` when it has to be closed or mounted anew.
pub fn this_process(on_trouble: impl Fn() + 'static) -> Host {
    let process = Process {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        id: std::process::id(),
    };
    Host {
        process,
        lock: Box::new(lock_store),
        lock_scope: lock_scope(),
        on_trouble: Rc::new(on_trouble),
    }
}

/// Locks a store's id until the result is dropped, or gives `None` if another process has it.
///
/// The lock is a name in the abstract socket namespace, which needs no shared folder and goes with its process.
fn lock_store(id: [u8; 16]) -> Option<Box<dyn Any>> {
    let name = format!("kantele-store-{}", hex::encode(id));
    let address = SocketAddr::from_abstract_name(name).ok()?;
    let socket = UnixDatagram::bind_addr(&address).ok()?;
    Some(Box::new(socket))
}

/// Identifies the processes that see such a lock: those in one network namespace of one boot of one machine.
fn lock_scope() -> Option<[u8; 24]> {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let mut scope = hex::decode(boot_id.trim().replace('-', "")).ok()?;
    let network_namespace = std::fs::metadata("/proc/self/ns/net").ok()?.ino();
    scope.extend(network_namespace.to_le_bytes());
    scope.try_into().ok()
}
