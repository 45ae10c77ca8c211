//! A gateway with a real store on a disk in memory. It runs on the driver's own thread, whenever the driver waits.
//!
//! It is given no RDMA device, so it declines every token but those of shared memory, and never dials an address.

use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kantele_runtime::{Executor, Remote};
use s3_gateway::{Gateway, Host, Process};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::disk::Disk;
use super::values::{BUCKETS, DOMAIN, READER, REGION, SECRET, USERS, WRITER};

/// A few full parts fill it.
const DISK_BYTES: usize = 32 << 20;
/// A wait that takes longer is a hang.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub struct Server {
    /// `None` while a management call has it.
    gateway: Option<Gateway<Disk>>,
    executor: Executor,
    disk: Disk,
    pub address: SocketAddr,
}

/// The parameters of an RPC method, as the gateway takes them.
fn parameters<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

impl Server {
    /// Starts a gateway with an empty store. `etag` is the value of that option.
    pub fn start(etag: &str) -> Self {
        let executor = Executor::new().unwrap();
        let mut gateway = Gateway::new(vec![Remote::current()]);
        let options = json!({"domain": DOMAIN, "region": REGION, "etag": etag});
        let gateway = executor.block_on(async move {
            gateway.set_options(parameters(options)).await.unwrap();
            add_users(&mut gateway).await;
            let listener = json!({"address": "127.0.0.1:0"});
            gateway.add_listener(parameters(listener)).await.unwrap();
            gateway
        });
        let mut server = Self {
            address: gateway.listeners()[0].address,
            gateway: Some(gateway),
            executor,
            disk: Disk::blank("disk", DISK_BYTES),
        };
        server.open_store();
        server
    }

    fn manage(&mut self, call: impl AsyncFnOnce(&mut Gateway<Disk>) + 'static) {
        let mut gateway = self.gateway.take().unwrap();
        let calling = async move {
            call(&mut gateway).await;
            gateway
        };
        self.gateway = Some(self.executor.block_on(calling));
    }

    fn open_store(&mut self) {
        let config = parameters(json!({"bdev_names": ["disk"], "create_if_blank": true}));
        let devices = vec![self.disk.clone()];
        let host = Host {
            process: Process {
                host: "driver".into(),
                id: 1,
            },
            lock: Box::new(|_| Some(Box::new(()))),
            lock_scope: None,
            on_trouble: Rc::new(|| panic!("the store has halted on a disk that works")),
        };
        self.manage(async |gateway| gateway.open_store(config, devices, host).await.unwrap());
    }

    /// Closes the store, and reads it again from its disk.
    pub fn reopen_store(&mut self) {
        self.manage(async |gateway| gateway.close_store().await.unwrap());
        self.open_store();
    }

    pub fn listen_for_shared_memory(&mut self, socket: &Path) {
        let config = parameters(json!({"socket": socket}));
        self.manage(async |gateway| gateway.add_shm_listener(config).unwrap());
    }

    /// Runs the gateway until `attempt` gives a result.
    pub fn run_until<T>(&self, awaited: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + WAIT_MAX;
        loop {
            if let Some(result) = attempt() {
                return result;
            }
            assert!(Instant::now() < deadline, "gave up waiting for {awaited}");
            self.executor.turn(true);
        }
    }

    pub fn stop(mut self) {
        let gateway = self.gateway.take().unwrap();
        self.executor.block_on(gateway.stop());
    }
}

async fn add_users(gateway: &mut Gateway<Disk>) {
    for name in USERS {
        let user = json!({"name": name, "access_key": name, "secret_key": SECRET});
        gateway.add_user(parameters(user)).await.unwrap();
    }
    for bucket in BUCKETS {
        for (user, access) in [(WRITER, "write"), (READER, "read")] {
            let grant = json!({"bucket": bucket, "user": user, "access": access});
            gateway.add_grant(parameters(grant)).await.unwrap();
        }
    }
}
