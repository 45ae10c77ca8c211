//! Starting tasks. A task stays on the thread that spawned it, but any thread may wake it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Poll;

use async_task::{Runnable, Task};

use super::inbox::{Inbox, Message};
use super::local::Local;
use super::run_queue::Priority;

/// Runs a future on this thread. Dropping the task cancels it; `detach` lets it run on.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    spawn_with(Priority::Ordinary, future)
}

/// Like [`spawn`], for a task that many others wait for. Whenever it is ready, it runs before the ordinary tasks.
///
/// It runs at most once in a turn, so it cannot starve them: if it uses up a turn, they go first in the next.
/// The tasks that it spawns are ordinary ones.
pub fn spawn_ahead<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    spawn_with(Priority::Ahead, future)
}

fn spawn_with<T: 'static>(priority: Priority, future: impl Future<Output = T> + 'static) -> Task<T> {
    let home = Local::current().inbox.clone();
    let (runnable, task) = async_task::spawn_local(future, move |runnable| schedule(runnable, priority, &home));
    runnable.schedule();
    task
}

/// Queues a task that has been woken. `home` is the inbox of the executor that the task belongs to.
fn schedule(runnable: Runnable, priority: Priority, home: &Arc<Inbox>) {
    match Local::try_current() {
        Some(local) if Arc::ptr_eq(&local.inbox, home) => local.tasks.push(runnable, priority),
        _ => home.send(Message::Wake(ManuallyDrop::new(runnable), priority)),
    }
}

/// Ends the calling task's slice. The task goes to the back of its queue, and runs again in a later turn.
pub async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
