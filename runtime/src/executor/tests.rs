use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_util::FutureExt;

use super::run_queue::TASK_BUDGET;
use super::*;
use crate::{Async, Stop, TimedOut, sleep, timeout};

/// A poller that always has work, and counts its turns.
#[derive(Default)]
struct BusyPoller {
    turns: Cell<u32>,
}

impl Poller for BusyPoller {
    fn poll(&self, _: Instant) -> bool {
        self.turns.update(|turns| turns + 1);
        true
    }
}

/// The names of tasks, in the order of their slices.
type Trace = Rc<RefCell<Vec<&'static str>>>;

/// Keeps the thread for at least `duration`. A loaded machine only makes it longer, which no test here minds.
fn work_for(duration: Duration) {
    let began = Instant::now();
    while began.elapsed() < duration {
        std::hint::spin_loop();
    }
}

async fn work_in_slices(name: &'static str, slice: Duration, trace: Trace) {
    loop {
        trace.borrow_mut().push(name);
        work_for(slice);
        yield_now().await;
    }
}

#[test]
fn work_and_wakes_cross_threads() {
    let stop = Stop::default();
    let token = stop.token();
    let (sender, receiver) = std::sync::mpsc::channel();
    let thread = std::thread::spawn(move || {
        let executor = Executor::new().unwrap();
        sender.send(Remote::current()).unwrap();
        executor.block_on(async move { token.stopped().await });
    });
    let remote = receiver.recv().unwrap();
    let other_thread = thread.thread().id();
    Executor::new().unwrap().block_on(async move {
        for _ in 0..1000 {
            let ran_on = remote.run(|| async { std::thread::current().id() }).await;
            assert_eq!(ran_on, other_thread);
        }
        stop.stop().await;
    });
    thread.join().unwrap();
}

#[test]
fn a_busy_poller_gets_two_turns_for_each_of_the_tasks() {
    Executor::new().unwrap().block_on(async {
        let poller = Rc::new(BusyPoller::default());
        let _polling = register_poller(poller.clone());
        for _ in 0..10 {
            yield_now().await;
        }
        assert_eq!(poller.turns.get(), 20);
    });
}

#[test]
fn a_turn_starts_no_task_after_100_us() {
    let executor = Executor::new().unwrap();
    let trace = Trace::default();
    let slice = Duration::from_micros(10);
    let _ahead = spawn_ahead(work_in_slices("ahead", slice, trace.clone()));
    let _ordinary: Vec<_> = (0..1000)
        .map(|_| spawn(work_in_slices("ordinary", slice, trace.clone())))
        .collect();
    for _ in 0..100 {
        executor.turn(false);
        let slices = trace.take().len();
        assert!((1..=10).contains(&slices), "a turn ran {slices} slices of 10 us");
    }
}

#[test]
fn a_reader_past_its_turn_yields_to_pollers_but_not_twice_in_a_row() {
    Executor::new().unwrap().block_on(async {
        let (reader, mut writer) = UnixStream::pair().unwrap();
        let reader = Async::new(reader).unwrap();
        writer.write_all(b"x").unwrap();
        let context = Context::from_waker(Waker::noop());
        work_for(TASK_BUDGET);
        assert!(reader.poll_turn(&context).is_ready(), "no poller is held up");

        let _polling = register_poller(Rc::new(BusyPoller::default()));
        assert!(reader.poll_turn(&context).is_pending());
        assert!(reader.poll_turn(&context).is_ready());
        let count = reader.io(Direction::Read, |mut stream| stream.read(&mut [0; 8])).await;
        assert_eq!(count.unwrap(), 1);
    });
}

#[test]
fn a_task_that_runs_ahead_overtakes_a_long_queue_whoever_wakes_it() {
    for is_woken_from_afar in [false, true] {
        let executor = Executor::new().unwrap();
        let trace = Trace::default();
        let (wake, woken) = oneshot::channel();
        let own_trace = trace.clone();
        let _ahead = spawn_ahead(async move {
            woken.await.unwrap();
            own_trace.borrow_mut().push("ahead");
        });
        let _ordinary: Vec<_> = (0..1000)
            .map(|_| spawn(work_in_slices("ordinary", TASK_BUDGET, trace.clone())))
            .collect();
        executor.turn(false);
        executor.turn(false);
        trace.take();

        if is_woken_from_afar {
            std::thread::spawn(|| wake.send(()).unwrap()).join().unwrap();
        } else {
            wake.send(()).unwrap();
        }
        executor.turn(false);
        assert_eq!(trace.borrow().first(), Some(&"ahead"));
    }
}

#[test]
fn a_task_that_runs_ahead_starves_no_other_and_lengthens_no_turn() {
    let executor = Executor::new().unwrap();
    let trace = Trace::default();
    let _first = spawn(work_in_slices("first", TASK_BUDGET, trace.clone()));
    let _second = spawn(work_in_slices("second", TASK_BUDGET, trace.clone()));
    let _ahead = spawn_ahead(work_in_slices("ahead", TASK_BUDGET, trace.clone()));
    for expected in ["ahead", "first", "ahead", "second"].repeat(3) {
        executor.turn(false);
        assert_eq!(trace.take(), [expected]);
    }
}

#[test]
fn a_task_that_yields_for_ever_starves_no_timer() {
    Executor::new().unwrap().block_on(async {
        let spinner = async {
            loop {
                yield_now().await;
            }
        };
        let moment = Duration::from_millis(1);
        assert_eq!(timeout(moment, spinner).await, Err::<(), _>(TimedOut));
        assert_eq!(timeout(Duration::from_secs(3600), sleep(moment)).await, Ok(()));
    });
}

/// Reads once from a stream, and counts the system calls.
async fn read_stream(stream: &Async<UnixStream>, calls: &Cell<u32>) -> usize {
    let mut space = [0; 8];
    let room = space.len();
    let mut read = |mut stream: &UnixStream| {
        calls.update(|calls| calls + 1);
        stream.read(&mut space)
    };
    let reading = poll_fn(|context| stream.poll_read_stream(context, room, &mut read));
    timeout(Duration::from_secs(10), reading).await.unwrap().unwrap()
}

#[test]
fn a_drained_stream_is_not_read_again_until_it_has_news() {
    Executor::new().unwrap().block_on(async {
        let (reader, mut writer) = UnixStream::pair().unwrap();
        let reader = Async::new(reader).unwrap();
        let calls = Cell::new(0);
        writer.write_all(b"ten bytes.").unwrap();
        assert_eq!(read_stream(&reader, &calls).await, 8);
        assert_eq!(read_stream(&reader, &calls).await, 2);
        assert!(read_stream(&reader, &calls).now_or_never().is_none());
        assert_eq!(calls.get(), 2);

        writer.write_all(b"x").unwrap();
        assert_eq!(read_stream(&reader, &calls).await, 1);
        drop(writer);
        assert_eq!(read_stream(&reader, &calls).await, 0);
    });
}

#[test]
fn an_end_that_comes_with_the_last_bytes_is_seen() {
    Executor::new().unwrap().block_on(async {
        let (reader, mut writer) = UnixStream::pair().unwrap();
        let reader = Async::new(reader).unwrap();
        writer.write_all(b"x").unwrap();
        drop(writer);
        // The one event for both is taken before the first read.
        sleep(Duration::from_millis(1)).await;
        let calls = Cell::new(0);
        assert_eq!(read_stream(&reader, &calls).await, 1);
        assert_eq!(read_stream(&reader, &calls).await, 0);
    });
}

#[test]
fn a_socket_is_served_beside_many_tasks_that_never_rest() {
    Executor::new().unwrap().block_on(async {
        let trace = Trace::default();
        let _busy: Vec<_> = (0..100)
            .map(|_| spawn(work_in_slices("busy", Duration::from_micros(10), trace.clone())))
            .collect();
        let (reader, mut writer) = UnixStream::pair().unwrap();
        let reader = Async::new(reader).unwrap();
        let reading = spawn(async move { read_stream(&reader, &Cell::new(0)).await });
        yield_now().await;
        writer.write_all(b"x").unwrap();
        trace.take();
        assert_eq!(reading.await, 1);
        assert!(trace.take().len() <= 400, "it has waited for more than four passes");
    });
}

#[test]
fn a_sleep_that_is_reset_ends_at_its_new_deadline() {
    Executor::new().unwrap().block_on(async {
        let hour = Duration::from_secs(3600);
        let moment = Duration::from_millis(5);
        for (first, second) in [(moment, 4 * moment), (hour, moment)] {
            let mut nap = sleep(first);
            let _ = poll_fn(|context| std::task::Poll::Ready(Pin::new(&mut nap).poll(context))).await;
            let deadline = Instant::now() + second;
            nap.reset(deadline);
            timeout(Duration::from_secs(10), nap).await.unwrap();
            assert!(Instant::now() >= deadline);
        }
    });
}
