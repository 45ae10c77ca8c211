//! What an NVMe completion says, as far as it matters here. SPDK gives every bdev's completions such a status.
#![expect(unsafe_code)]

use kantele_runtime::IoError;
use spdk_sys as sys;

// From the NVMe base specification, "Generic Command Status Definition".
const GENERIC_STATUS_TYPE: i32 = 0;
const SUCCESSFUL_COMPLETION: i32 = 0x00;
const INVALID_COMMAND_OPCODE: i32 = 0x01;
const INVALID_FIELD_IN_COMMAND: i32 = 0x02;
const COMMAND_SEQUENCE_ERROR: i32 = 0x0c;
const HOST_IDENTIFIER_INCONSISTENT_FORMAT: i32 = 0x18;
const HOST_IDENTIFIER_NOT_INITIALIZED: i32 = 0x27;
const RESERVATION_CONFLICT: i32 = 0x83;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NvmeStatus {
    Success,
    /// A reservation or a registration stands in the way.
    Conflict,
    /// The drive lacks the command or one of its options, or has no id for this host.
    Unsupported,
    Failure,
}

impl NvmeStatus {
    /// # Safety
    /// The I/O has completed, and has not been freed.
    pub unsafe fn of(io: *mut sys::spdk_bdev_io) -> Self {
        let mut dword_0 = 0;
        let mut status_type = 0;
        let mut code = 0;
        // SAFETY: it reads the I/O, and writes to the locals.
        unsafe { sys::spdk_bdev_io_get_nvme_status(io, &raw mut dword_0, &raw mut status_type, &raw mut code) };
        if status_type != GENERIC_STATUS_TYPE {
            return Self::Failure;
        }
        match code {
            SUCCESSFUL_COMPLETION => Self::Success,
            RESERVATION_CONFLICT => Self::Conflict,
            INVALID_COMMAND_OPCODE
            | INVALID_FIELD_IN_COMMAND
            | COMMAND_SEQUENCE_ERROR
            | HOST_IDENTIFIER_INCONSISTENT_FORMAT
            | HOST_IDENTIFIER_NOT_INITIALIZED => Self::Unsupported,
            _ => Self::Failure,
        }
    }

    /// The error to report for an I/O that has failed with this status.
    pub fn as_error(self) -> IoError {
        match self {
            Self::Conflict => IoError::Reserved,
            Self::Success | Self::Unsupported | Self::Failure => IoError::Failed,
        }
    }

    pub fn require_success(self) -> Result<(), IoError> {
        match self {
            Self::Success => Ok(()),
            failed => Err(failed.as_error()),
        }
    }
}
