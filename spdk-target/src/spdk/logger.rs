//! Sends the `log` crate's records to SPDK's log, and that to outputs which never block.

use std::ffi::CStr;

use log::{Level, LevelFilter, Log, Metadata, Record};
use spdk_sys as sys;

use super::c_text;
use crate::log_output;

struct SpdkLog;

impl Log for SpdkLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => sys::SPDK_LOG_ERROR,
            Level::Warn => sys::SPDK_LOG_WARN,
            _ => sys::SPDK_LOG_NOTICE,
        };
        // A line break in a name must not start a line of its own.
        let text = c_text(&record.args().to_string().replace(char::is_control, "\u{fffd}"));
        let file = c_text(
            record
                .file()
                .and_then(|path| path.rsplit('/').next())
                .unwrap_or_default(),
        );
        let (line, source) = (
            record.line().unwrap_or(0).cast_signed(),
            c_text(record.target().split("::").next().unwrap_or_default()),
        );
        // SAFETY: all are C strings, and the format takes exactly one. Any thread may log.
        unsafe {
            sys::spdk_log(
                level,
                file.as_ptr(),
                line,
                source.as_ptr(),
                c"%s\n".as_ptr(),
                text.as_ptr(),
            )
        };
    }

    fn flush(&self) {}
}

/// Takes the place of SPDK's own output.
pub(super) unsafe extern "C" fn on_line(line: *const sys::kantele_log_line) {
    // SAFETY: the shim passes a line whose strings are set, and valid during this call.
    let (line, [time, origin, text]) = unsafe {
        let line = &*line;
        (
            line,
            [line.time, line.origin, line.text].map(|text| CStr::from_ptr(text).to_string_lossy()),
        )
    };
    if line.is_debug || log_output::admits(&origin, &text) {
        if line.is_for_stderr {
            log_output::to_stderr(&format!("{time}{origin}{text}"));
        }
        if line.is_for_syslog {
            log_output::to_syslog(line.severity, &format!("{origin}{text}"));
        }
    }
}

pub fn install() {
    log_output::start();
    if log::set_logger(&SpdkLog).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
