//! Copying to and from a pool whose file may shrink at any moment. The kernel copies, and so fails where the processor
//! would raise SIGBUS.
#![expect(unsafe_code)]

use std::io;

use crate::s3::error::Error;

/// The kernel copies no more than 2 GiB in one call.
const STEP_BYTES: usize = 1 << 30;

/// # Safety
/// Both spans have `bytes`, are mapped, and do not overlap. Nothing else uses the target meanwhile.
pub unsafe fn guarded_copy(source: *const u8, target: *mut u8, bytes: usize) -> Result<(), Error> {
    for done in (0..bytes).step_by(STEP_BYTES) {
        let step = STEP_BYTES.min(bytes - done);
        let span_at = |start: *const u8| libc::iovec {
            iov_base: start.wrapping_add(done).cast_mut().cast(),
            iov_len: step,
        };
        // SAFETY: the call copies within this process, between spans that the caller vouches for.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &span_at(target), 1, &span_at(source), 1, 0) };
        match usize::try_from(copied).map_err(|_| io::Error::last_os_error()) {
            Ok(count) if count == step => {}
            Err(cause) if cause.raw_os_error() != Some(libc::EFAULT) => {
                return Err(Error::system("copy a pool's bytes")(cause));
            }
            _ => return Err(Error::PoolShrunk),
        }
    }
    Ok(())
}
