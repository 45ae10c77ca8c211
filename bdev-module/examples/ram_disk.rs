//! Serves 64 MiB of memory as Gusli device 11, without SPDK: `ram_disk SOCKET`.

use gusli_server::{ExportConfig, Server};
use kantele_runtime::{Executor, RamDisk, Remote};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let socket = std::env::args_os().nth(1).ok_or("give the path of a socket")?.into();
    Executor::new()?.block_on(async {
        let mut server = Server::new(vec![Remote::current()])?;
        let config = ExportConfig {
            id: "11".into(),
            socket,
            ..ExportConfig::default()
        };
        server
            .create_export(config, RamDisk::new("ram", 4096, vec![0; 64 << 20]))
            .await?;
        println!("serving");
        std::future::pending().await
    })
}
