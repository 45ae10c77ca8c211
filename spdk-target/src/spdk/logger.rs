//! Sends the `log` crate's records to SPDK's log.

use log::{Level, LevelFilter, Log, Metadata, Record};
use spdk_sys as sys;

use super::c_text;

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
        let file = c_text(record.file().and_then(|path| path.rsplit('/').next()).unwrap_or_default());
        let (line, source) =
            (record.line().unwrap_or(0).cast_signed(), c_text(record.target().split("::").next().unwrap_or_default()));
        // SAFETY: all are C strings, and the format takes exactly one. Any thread may log.
        unsafe { sys::spdk_log(level, file.as_ptr(), line, source.as_ptr(), c"%s\n".as_ptr(), text.as_ptr()) };
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&SpdkLog).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
