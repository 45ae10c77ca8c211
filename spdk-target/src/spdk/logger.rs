//! Sends the `log` crate's records to SPDK's log, and SPDK's log to outputs that never block.
#![expect(unsafe_code)]

use log::{Level, LevelFilter, Log, Metadata, Record};
use spdk_sys as sys;

use super::text;
use crate::logging;

struct SpdkLog;

impl Log for SpdkLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => sys::SPDK_LOG_ERROR,
            Level::Warn => sys::SPDK_LOG_WARN,
            Level::Info | Level::Debug | Level::Trace => sys::SPDK_LOG_NOTICE,
        };
        // A line break in a name must not start a line of its own.
        let message = record.args().to_string().replace(char::is_control, "\u{fffd}");
        let message = text::to_c(&message);
        let path = record.file().unwrap_or_default();
        let file_name = text::to_c(path.rsplit('/').next().unwrap_or_default());
        let line = record.line().unwrap_or(0).cast_signed();
        // It stands where SPDK shows the function.
        let crate_name = text::to_c(record.target().split("::").next().unwrap_or_default());
        // SAFETY: all are C strings, and the format takes exactly one. Any thread may log.
        unsafe {
            sys::spdk_log(
                level,
                file_name.as_ptr(),
                line,
                crate_name.as_ptr(),
                c"%s\n".as_ptr(),
                message.as_ptr(),
            );
        }
    }

    fn flush(&self) {}
}

/// Takes the place of SPDK's own output.
pub(super) unsafe extern "C" fn on_line(line: *const sys::kantele_log_line) {
    // SAFETY: the shim passes a line that is valid during this call.
    let line = unsafe { &*line };
    // SAFETY: the shim sets each of a line's strings.
    let [time, origin, message] = [line.time, line.origin, line.text].map(|part| unsafe { text::from_c(part) });
    // Whoever turns on a debug log wants all of it.
    if !line.is_debug && !logging::admits(&origin, &message) {
        return;
    }
    if line.is_for_stderr {
        logging::to_stderr(&format!("{time}{origin}{message}"));
    }
    if line.is_for_syslog {
        logging::to_syslog(line.severity, &format!("{origin}{message}"));
    }
}

/// Starts the log's outputs, and makes SPDK's log the `log` crate's. Call this before the application starts.
pub fn install() {
    logging::start();
    if log::set_logger(&SpdkLog).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
