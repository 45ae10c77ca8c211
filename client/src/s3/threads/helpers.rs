//! Threads that join in a caller's work, and borrow what it borrows.
//!
//! Invariants:
//! - A helper calls the work only if it has counted itself in while the invitation was open.
//! - The caller returns, or unwinds, only after it has closed the invitation and the count has fallen to zero.
#![expect(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};

use super::pool::ThreadPool;
use crate::s3::control;

const THREADS_MAX: usize = 1024;

type Work<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Attendance {
    /// `None` once the invitation has been closed.
    work: Option<Work<'static>>,
    helping: usize,
    has_panicked: bool,
}

#[derive(Default)]
struct Invitation {
    attendance: Mutex<Attendance>,
    one_has_left: Condvar,
}

impl Invitation {
    fn accept(&self) {
        let mut attendance = self.attendance.lock().unwrap();
        let Some(work) = attendance.work else { return };
        attendance.helping += 1;
        drop(attendance);

        let outcome = catch_unwind(AssertUnwindSafe(work));
        let mut attendance = self.attendance.lock().unwrap();
        attendance.helping -= 1;
        attendance.has_panicked |= outcome.is_err();
        self.one_has_left.notify_one();
    }
}

/// Closes the invitation when it is dropped, and waits for those who have accepted it.
struct Host(Arc<Invitation>);

impl Drop for Host {
    fn drop(&mut self) {
        let mut attendance = self.0.attendance.lock().unwrap();
        attendance.work = None;
        let is_helped = |attendance: &mut Attendance| attendance.helping > 0;
        drop(self.0.one_has_left.wait_while(attendance, is_helped));
    }
}

pub struct Helpers(ThreadPool);

impl Default for Helpers {
    fn default() -> Self {
        Self(ThreadPool::new("kantele-part", THREADS_MAX))
    }
}

impl Helpers {
    /// Runs `work` on this thread, and meanwhile on up to `count` others, under this thread's control.
    pub fn run_with(&self, count: usize, work: Work<'_>) {
        if count == 0 {
            return work();
        }
        let invitation = Arc::<Invitation>::default();
        let host = Host(invitation.clone());
        // SAFETY: by the invariants above, the reference is used only until `host` has been dropped.
        let lent = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        invitation.attendance.lock().unwrap().work = Some(lent);
        for _ in 0..count {
            let invitation = invitation.clone();
            let control = control::current();
            // Without a helper, the work is only slower.
            let _ = self.0.run(move || control::under(control, || invitation.accept()));
        }
        work();
        drop(host);
        let has_panicked = invitation.attendance.lock().unwrap().has_panicked;
        assert!(!has_panicked, "a helper thread has panicked");
    }
}
