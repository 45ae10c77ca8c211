//! A server that goes away.

use std::time::Duration;

use kantele_gusli::{Error, Request, Segment};

use crate::fixture::*;

#[test]
fn a_restart_with_io_in_flight_is_only_a_delay() {
    for mode in MODES {
        let mut served = Served::new(mode);
        let mut device = served.open();
        for _ in 0..3 {
            served.disk.ram.with_contents(|bytes| bytes.fill(0));
            served.disk.data.close();
            let before = served.disk.data.arrived();
            let mut blocks = numbered_blocks(&device, 2000).enumerate();
            for tag in 0..1000 {
                let pair = blocks.by_ref().take(2).map(|(index, buffer)| Segment {
                    offset: offset(index),
                    buffer,
                });
                device.submit(Request::write_gathered(pair).with_tag(tag)).unwrap();
            }
            nothing_completes_until(&mut device, || served.disk.data.arrived() > before);
            served.stop();
            served.start();
            let segments = all_succeed(&mut device, 1000)
                .into_iter()
                .flat_map(Request::into_segments);
            for (index, segment) in segments.enumerate() {
                assert_eq!(segment.buffer[..], numbered(index));
                assert_eq!(served.disk.block(index), numbered(index));
            }
        }
    }
}

#[test]
fn requests_fail_after_a_long_outage_and_work_as_soon_as_it_is_over() {
    for mode in MODES {
        let mut served = Served::adjusted(mode, |served| served.options.reconnect_timeout = SHORT);
        let mut device = served.open();
        served.stop();
        let failed = device.run(Request::write(0, one_block(&device)));
        assert!(matches!(failed.result, Err(Error::Disconnected)));
        served.start();
        // Longer than any pause between two attempts.
        std::thread::sleep(Duration::from_millis(300));
        succeed(&mut device, failed.request.unwrap());
        assert_eq!(served.disk.block(0), numbered(0));
    }
}

#[test]
fn nothing_is_repeated_on_a_smaller_device() {
    let mut served = Served::new(Mode::Extended);
    let mut device = served.open();
    served.stop();
    served.disk = Disk::new(DISK_BYTES / 2, Route::Direct);
    served.start();
    assert!(matches!(write_first_block(&mut device), Err(Error::DeviceChanged)));
    assert_eq!(served.disk.data.arrived(), 0);
}

#[test]
fn a_cancelled_write_is_not_repeated() {
    let mut served = Served::new(Mode::Extended);
    let mut device = served.open();
    // The read registers the buffer, so that the write can go straight into the ring.
    let buffer = into_buffer(read_first_block(&mut device).unwrap());
    served.stop();
    device.submit(Request::write(0, buffer).with_tag(7)).unwrap();
    assert_eq!(device.cancel(7), 1);
    served.start();
    read_first_block(&mut device).unwrap();
    assert_eq!(served.disk.data.arrived(), 2, "only the two reads");
}
