//! Timing each poll of some futures. A poll is how long a future holds up its thread.

use std::cell::RefCell;
use std::pin::pin;
use std::time::Duration;

use crate::clock;

/// The list is allocated up front, so that its growth is not timed. Its pages take RAM only once they are used.
const POLLS_EXPECTED_MAX: usize = 1 << 24;

thread_local! {
    /// How long each poll has taken. It is present only during [`report`].
    static POLLS: RefCell<Option<Vec<Duration>>> = const { RefCell::new(None) };
}

/// Runs a future so that [`report`] sees its polls.
pub async fn watched<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    std::future::poll_fn(|context| {
        POLLS.with_borrow_mut(|polls| {
            let Some(polls) = polls else {
                return future.as_mut().poll(context);
            };
            let (poll, spent) = clock::time_without_device(|| future.as_mut().poll(context));
            polls.push(spent);
            poll
        })
    })
    .await
}

/// Does some work, and prints how long the polls of watched futures took meanwhile.
pub fn report<T>(when: &str, work: impl FnOnce() -> T) -> T {
    POLLS.set(Some(Vec::with_capacity(POLLS_EXPECTED_MAX)));
    let result = work();
    let mut polls = POLLS.take().unwrap_or_default();
    polls.sort_unstable();

    let count = polls.len();
    let median = polls[count / 2];
    let most = polls[count * 999 / 1000];
    let longest = polls[count - 1];
    let long_count = polls.iter().filter(|spent| spent.as_millis() >= 1).count();
    println!(
        "  polls {when}: median {median:.0?}, 99.9% {most:.0?}, longest {longest:.3?}; \
         {long_count} of {count} took 1 ms or more"
    );
    result
}
