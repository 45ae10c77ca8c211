//! `kantele --inspect`: printing a store that lies in files or on the kernel's block devices. SPDK is not started.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use kantele_runtime::{Executor, ReadOnlyFile};
use kantele_store::InspectError;

/// Prints the store, and fails with a message if it cannot be read whole.
pub fn print_store(paths: &[PathBuf]) -> Result<(), String> {
    let mut devices = Vec::new();
    for path in paths {
        devices.push(ReadOnlyFile::open(path).map_err(|cause| format!("cannot open {path:?}: {cause}"))?);
    }
    let executor = Executor::new().map_err(|cause| cause.to_string())?;
    let outcome = executor.block_on(async move {
        let mut output = BufWriter::new(std::io::stdout().lock());
        let losses = kantele_store::inspect(&devices, &mut output).await?;
        output.flush()?;
        Ok(losses)
    });
    match outcome {
        Ok(losses) if losses.is_empty() => Ok(()),
        Ok(losses) => Err(format!("damage was passed over:\n  {}", losses.join("\n  "))),
        // The reader, such as `head`, has seen enough.
        Err(InspectError::Output(cause)) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}
