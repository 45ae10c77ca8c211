//! A thread that waits for syslog, so that no other has to.

use std::ffi::{CStr, CString};
use std::sync::mpsc;

/// Beyond this many lines, further ones are dropped.
const BACKLOG_MAX: usize = 1024;

struct Line {
    severity: i32,
    text: CString,
}

pub struct Syslog(mpsc::SyncSender<Line>);

impl Syslog {
    /// Starts the thread, which passes each line with its severity to `write`.
    pub fn start(write: impl Fn(i32, &CStr) + Send + 'static) -> Self {
        let (sender, lines) = mpsc::sync_channel::<Line>(BACKLOG_MAX);
        let forward = move || {
            for line in lines {
                write(line.severity, &line.text);
            }
        };
        // Without the thread, stderr still has every line.
        let _ = std::thread::Builder::new().name("syslog".into()).spawn(forward);
        Self(sender)
    }

    /// Queues a line, or drops it if the backlog is full.
    pub fn send(&self, severity: i32, text: &str) {
        if let Ok(text) = CString::new(text) {
            let _ = self.0.try_send(Line { severity, text });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syslog_that_hangs_holds_up_no_sender() {
        // A send on this channel waits for its receiver, which reads only at the end.
        let (hanging, written) = mpsc::sync_channel(0);
        let syslog = Syslog::start(move |_, _| hanging.send(()).unwrap());
        for _ in 0..3 * BACKLOG_MAX {
            syslog.send(libc::LOG_ERR, "a line");
        }
        drop(syslog);
        let kept = written.iter().count();
        assert!(
            (BACKLOG_MAX..=BACKLOG_MAX + 1).contains(&kept),
            "{kept} lines were kept"
        );
    }
}
