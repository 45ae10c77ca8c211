//! Cancelling, time-outs, closing and throttling.

use std::os::unix::net::UnixListener;
use std::sync::mpsc;
use std::time::Instant;

use kantele_gusli::{Background, Device, DeviceConfig, Error, Location, Options, Request, Segment};

use crate::fixture::*;

#[test]
fn a_cancelled_read_keeps_its_buffer_until_the_device_is_done() {
    for mode in MODES {
        let served = Served::new(mode);
        let mut device = served.open();
        served.disk.data.close();
        device.submit(Request::read(0, one_block(&device)).with_tag(5)).unwrap();
        nothing_completes_until(&mut device, || served.disk.data.arrived() == 1);
        assert_eq!(device.cancel(4), 0);
        assert_eq!(device.cancel(5), 1);
        assert_eq!(device.cancel(5), 0);
        let done = device.poll().unwrap();
        assert!(matches!(done.result, Err(Error::Cancelled)));
        assert!(done.request.is_none());
        assert!(device.reclaim().is_none());

        served.disk.data.open();
        let started = Instant::now();
        let request = loop {
            match device.reclaim() {
                Some(request) => break request,
                None => assert!(started.elapsed() < LONG),
            }
        };
        assert_eq!(request.tag, 5);
        assert_eq!(into_buffer(request)[..], [0; BLOCK]);
        assert!(device.wait(None).is_none());
    }
}

#[test]
fn a_request_that_has_not_started_comes_back_whole_and_never_runs() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    device
        .enqueue(Request::read(0, one_block(&device)).with_tag(5))
        .unwrap();
    device.cancel(5);
    let request = device.poll().unwrap().request.unwrap();
    succeed(&mut device, Request::flush());
    assert_eq!(served.disk.data.arrived(), 0);
    assert_eq!(into_buffer(request)[..], numbered(0));
}

#[test]
fn the_background_cancels_times_out_and_reclaims() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    let mut writes = numbered_writes(&device, 4);
    // The first write registers the memory of all four.
    succeed(&mut device, writes.next().unwrap());
    let (reclaim, reclaimed) = mpsc::channel();
    let (complete, completed) = mpsc::channel();
    let device = Background::new(device, move |request| reclaim.send(request.tag).unwrap()).unwrap();
    served.disk.data.close();
    served.disk.flushes.close();
    for request in writes {
        let complete = complete.clone();
        let callback = move |done| complete.send(done).unwrap();
        device.submit(request, callback).unwrap();
    }
    drop(complete);

    let flush = device.run(Request::flush().with_tag(9).with_timeout(SHORT));
    assert!(matches!(flush.result, Err(Error::TimedOut)));
    device.cancel(2);
    let done = completed.recv().unwrap();
    assert_eq!(done.tag, 2);
    assert!(matches!(done.result, Err(Error::Cancelled)));
    assert!(done.request.is_none());

    served.disk.data.open();
    served.disk.flushes.open();
    assert!(reclaimed.iter().any(|tag| tag == 2));
    let mut succeeded: Vec<u64> = completed.iter().map(|done| done.into_result().unwrap().tag).collect();
    succeeded.sort_unstable();
    assert_eq!(succeeded, [1, 3]);
}

#[test]
fn dropping_the_background_completes_what_is_outstanding() {
    let device = Device::open(&DeviceConfig::new("s", Location::Stuck), &Options::default()).unwrap();
    let device = Background::new(device, drop).unwrap();
    let (complete, completed) = mpsc::channel();
    device
        .submit(Request::flush(), move |done| complete.send(done.result).unwrap())
        .unwrap();
    drop(device);
    assert!(matches!(completed.try_recv(), Ok(Err(Error::Cancelled))));
}

#[test]
fn a_time_out_covers_the_backgrounds_wait_for_room() {
    let mut options = Options::default();
    options.requests_max = 1;
    let device = Device::open(&DeviceConfig::new("s", Location::Stuck), &options).unwrap();
    let device = Background::new(device, drop).unwrap();
    device.submit(Request::flush(), drop).unwrap();
    let rejected = device.submit(Request::flush().with_timeout(SHORT), drop).unwrap_err();
    assert!(matches!(rejected.error, Error::TimedOut));
}

#[test]
fn closing_gives_up_on_a_server_that_cannot_drain() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    served.disk.data.close();
    device.submit(Request::read(0, one_block(&device))).unwrap();
    nothing_completes_until(&mut device, || served.disk.data.arrived() == 1);
    let (closed, has_closed) = mpsc::channel();
    std::thread::spawn(move || {
        drop(device);
        closed.send(()).unwrap();
    });
    assert_eq!(has_closed.recv_timeout(LONG), Ok(()));
}

#[test]
fn a_request_times_out_on_a_stuck_disk_and_on_an_absent_server() {
    for mode in MODES {
        let mut served = Served::new(mode);
        let mut device = served.open();
        served.disk.data.close();
        let mut read = || device.run(Request::read(0, one_block(&device)).with_timeout(SHORT));
        assert!(matches!(read().result, Err(Error::TimedOut)));
        served.stop();
        assert!(matches!(read().result, Err(Error::TimedOut)));
    }
}

#[test]
fn opening_times_out_on_a_server_that_never_answers() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mute");
    let _listener = UnixListener::bind(&path).unwrap();
    let mut options = Options::default();
    options.open_timeout = SHORT;
    let opened = Device::open(&DeviceConfig::new("11", Location::Socket(path)), &options);
    assert!(matches!(opened, Err(Error::TimedOut)));
}

fn two_ranges(device: &Device) -> Request {
    Request::read_scattered(numbered_blocks(device, 2).map(|buffer| Segment { offset: 0, buffer }))
}

fn submit_many(device: &mut Device, count: usize) {
    for _ in 0..count {
        device.submit(two_ranges(device)).unwrap();
    }
}

/// Each of these limits has room for three requests of two ranges, and not for a fourth.
const LIMITS: [fn(&mut Options); 3] = [
    |options| options.requests_max = 3,
    |options| options.bytes_max = offset(7),
    |options| options.ranges_max = 7,
];

#[test]
fn requests_bytes_and_ranges_each_throttle() {
    for limit in LIMITS {
        let mut served = Served::new(Mode::Extended);
        limit(&mut served.options);
        served.options.waits_for_room = false;
        let mut device = served.open();
        served.disk.data.close();
        submit_many(&mut device, 3);
        let rejected = device.submit(two_ranges(&device)).unwrap_err();
        assert!(matches!(rejected.error, Error::Throttled));
        assert_eq!(rejected.request.segments().len(), 2);

        served.disk.data.open();
        all_succeed(&mut device, 3);
    }
}

#[test]
fn a_submission_waits_for_room_until_its_time_out() {
    for limit in LIMITS {
        let mut served = Served::new(Mode::Extended);
        limit(&mut served.options);
        let mut device = served.open();
        served.disk.data.close();
        submit_many(&mut device, 3);
        let rejected = device.submit(two_ranges(&device).with_timeout(SHORT)).unwrap_err();
        assert!(matches!(rejected.error, Error::TimedOut));
        assert_eq!(rejected.request.segments().len(), 2);

        served.disk.data.open();
        submit_many(&mut device, 10);
        all_succeed(&mut device, 13);
    }
}

#[test]
fn a_request_over_a_limit_runs_alone() {
    let served = Served::adjusted(Mode::Extended, |served| served.options.bytes_max = 1);
    let mut device = served.open();
    served.disk.data.close();
    submit_many(&mut device, 1);
    let second = device.submit(two_ranges(&device).with_timeout(SHORT));
    assert!(matches!(second.unwrap_err().error, Error::TimedOut));

    served.disk.data.open();
    submit_many(&mut device, 2);
    all_succeed(&mut device, 3);
}
