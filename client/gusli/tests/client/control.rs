//! Cancelling, time-outs and throttling.

use std::os::unix::net::UnixListener;
use std::sync::mpsc;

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
        assert_eq!((device.cancel(4), device.cancel(5), device.cancel(5)), (0, 1, 0));
        let done = device.poll().unwrap();
        assert!(matches!(done.result, Err(Error::Cancelled)) && done.request.is_none() && device.reclaim().is_none());

        served.disk.data.open();
        let request = std::iter::repeat_with(|| device.reclaim()).flatten().next().unwrap();
        assert_eq!((request.tag, &request.segments()[0].buffer[..]), (5, &[0; BLOCK][..]));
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
    device.run(Request::flush()).into_result().unwrap();
    assert_eq!(
        (served.disk.data.arrived(), &request.segments()[0].buffer[..]),
        (0, &numbered(0)[..])
    );
}

#[test]
fn the_background_cancels_times_out_and_reclaims() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    let mut writes = numbered_writes(&device, 4);
    device.run(writes.next().unwrap()).into_result().unwrap();
    let ((reclaim, reclaimed), (complete, completed)) = (mpsc::channel(), mpsc::channel());
    let device = Background::new(device, move |request| reclaim.send(request.tag).unwrap()).unwrap();
    served.disk.data.close();
    for (request, complete) in writes.zip(std::iter::repeat(complete)) {
        device
            .submit(request, move |done| complete.send(done).unwrap())
            .unwrap();
    }
    served.disk.flushes.close();
    assert!(matches!(
        device.run(Request::flush().with_tag(9).with_timeout(SHORT)).result,
        Err(Error::TimedOut)
    ));
    device.cancel(2);
    let done = completed.recv().unwrap();
    assert!(done.tag == 2 && matches!(done.result, Err(Error::Cancelled)) && done.request.is_none());

    served.disk.data.open();
    served.disk.flushes.open();
    assert!(reclaimed.iter().any(|tag| tag == 2));
    assert!(completed.iter().all(|done| done.tag != 2 && done.result.is_ok()));
}

#[test]
fn dropping_the_background_completes_what_is_outstanding() {
    let device = Device::open(&DeviceConfig::new("s", Location::Stuck), &Options::default()).unwrap();
    let (device, (complete, completed)) = (Background::new(device, drop).unwrap(), mpsc::channel());
    device
        .submit(Request::flush(), move |done| complete.send(done.result).unwrap())
        .unwrap();
    drop(device);
    assert!(matches!(completed.try_recv(), Ok(Err(Error::Cancelled))));
}

#[test]
fn a_request_times_out_on_a_stuck_disk_and_on_an_absent_server() {
    for mode in MODES {
        let mut served = Served::new(mode);
        let mut device = served.open();
        served.disk.data.close();
        for _ in 0..2 {
            let done = device.run(Request::read(0, one_block(&device)).with_timeout(SHORT));
            assert!(matches!(done.result, Err(Error::TimedOut)));
            served.stop();
        }
    }
}

#[test]
fn opening_times_out_on_a_server_that_never_answers() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut options) = (folder.path().join("mute"), Options::default());
    let _listener = UnixListener::bind(&path).unwrap();
    options.open_timeout = SHORT;
    assert!(matches!(
        Device::open(&DeviceConfig::new("11", Location::Socket(path)), &options),
        Err(Error::TimedOut)
    ));
}

fn two_ranges(device: &Device) -> Request {
    Request::read_scattered(numbered_blocks(device, 2).map(|buffer| Segment { offset: 0, buffer }))
}

#[test]
fn requests_bytes_and_ranges_each_throttle() {
    let limits: [fn(&mut Options); 3] = [
        |options| options.requests_max = 3,
        |options| options.bytes_max = offset(7),
        |options| options.ranges_max = 7,
    ];
    for (limit, waits) in limits.into_iter().flat_map(|limit| [(limit, false), (limit, true)]) {
        let mut served = Served::new(Mode::Extended);
        limit(&mut served.options);
        served.options.waits_for_room = waits;
        let mut device = served.open();
        served.disk.data.close();
        (0..3).for_each(|_| device.submit(two_ranges(&device)).unwrap());
        let rejected = device.submit(two_ranges(&device).with_timeout(SHORT)).unwrap_err();
        assert!(matches!(
            (waits, rejected.error),
            (false, Error::Throttled) | (true, Error::TimedOut)
        ));
        assert_eq!(rejected.request.segments().len(), 2);

        served.disk.data.open();
        let more = if waits { 10 } else { 0 };
        (0..more).for_each(|_| device.submit(two_ranges(&device)).unwrap());
        all_succeed(&mut device, 3 + more);
    }
}

#[test]
fn a_request_over_a_limit_runs_alone() {
    let served = Served::adjusted(Mode::Extended, |served| served.options.bytes_max = 1);
    let mut device = served.open();
    (0..3).for_each(|_| device.submit(two_ranges(&device)).unwrap());
    all_succeed(&mut device, 3);
}
