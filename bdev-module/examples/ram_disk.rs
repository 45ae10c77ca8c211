//! Serves 64 MiB of memory as Gusli device 11, without SPDK: `ram_disk SOCKET`.

use gusli_server::{ExportConfig, Server};
use kantele_runtime::{Executor, RamDisk, Remote};

const BLOCK_BYTES: u32 = 4096;
const DISK_BYTES: usize = 64 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let socket = std::env::args_os().nth(1).ok_or("give the path of a socket")?;
    let config = ExportConfig {
        id: "11".into(),
        socket: socket.into(),
        ..ExportConfig::default()
    };
    let disk = RamDisk::new("ram", BLOCK_BYTES, vec![0; DISK_BYTES]);

    Executor::new()?.block_on(async {
        // This thread accepts the connections, and is also their only worker.
        let mut server = Server::new(vec![Remote::current()])?;
        server.create_export(config, disk).await?;
        println!("serving");
        std::future::pending().await
    })
}
