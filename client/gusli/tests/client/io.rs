//! Data gets where it should, in every way of asking.

use std::sync::mpsc;

use kantele_gusli::{Access, Background, Buffer, Device, Error, Request, Segment};

use crate::fixture::*;

/// Random requests, one at a time, against a model.
pub fn matches_a_model(device: &mut Device, unit: usize) {
    let (mut random, mut model) = (fastrand::Rng::with_seed(3), vec![0; 4 << 20]);
    for _ in 0..30 {
        let units = 1 << random.usize(..(model.len() / unit).ilog2() as usize);
        let (bytes, at) = (
            random.usize(units..2 * units) * unit,
            random.usize(..model.len() / unit) * unit,
        );
        let span = at..model.len().min(at + bytes);
        let mut buffer = device.allocate(span.len()).unwrap();
        random.fill(&mut buffer);
        if random.bool() {
            model[span].copy_from_slice(&buffer);
            device.run(Request::write(at as u64, buffer)).into_result().unwrap();
        } else {
            let request = device.run(Request::read(at as u64, buffer)).into_result().unwrap();
            assert!(request.segments()[0].buffer[..] == model[span]);
        }
    }
}

pub fn scatters_ten_thousand_ranges(device: &mut Device) {
    const COUNT: usize = 10_000;
    let place = |index: usize| offset(index * 7919 % COUNT * 3);
    let segments = numbered_blocks(device, COUNT).enumerate().map(|(at, buffer)| Segment {
        offset: place(at),
        buffer,
    });
    let written = device.run(Request::write_gathered(segments)).into_result().unwrap();
    let reversed = written.into_segments().zip((0..COUNT).rev());
    let segments = reversed.map(|(segment, index)| Segment {
        offset: place(index),
        ..segment
    });
    let read = device.run(Request::read_scattered(segments)).into_result().unwrap();
    assert!(
        read.segments()
            .iter()
            .rev()
            .enumerate()
            .all(|(index, segment)| segment.buffer[..] == numbered(index))
    );
}

pub fn keeps_thousands_in_flight(device: &mut Device) {
    numbered_writes(device, 3000).for_each(|request| device.enqueue(request).unwrap());
    all_succeed(device, 3000);
    let all = device
        .run(Request::read(0, device.allocate(3000 * BLOCK).unwrap()))
        .into_result()
        .unwrap();
    assert!(
        all.segments()[0]
            .buffer
            .chunks(BLOCK)
            .enumerate()
            .all(|(index, block)| block == numbered(index))
    );
}

#[test]
fn blocking_polled_and_scattered_io_direct_and_bounced() {
    for (mode, is_direct) in MODES
        .into_iter()
        .map(|mode| (mode, true))
        .chain([(Mode::Extended, false)])
    {
        let served = Served::adjusted(mode, |served| served.disk = Disk::new(DISK_BYTES, is_direct));
        let mut device = served.open();
        assert_eq!(
            (device.info().is_stock, device.info().bytes),
            (mode != Mode::Extended, DISK_BYTES as u64)
        );
        matches_a_model(&mut device, BLOCK);
        scatters_ten_thousand_ranges(&mut device);
        keeps_thousands_in_flight(&mut device);
        assert_eq!(served.disk.block(2999), numbered(2999));
    }
}

#[test]
fn callbacks_from_many_threads() {
    for mode in MODES {
        let served = Served::adjusted(mode, |served| served.options.requests_max = 8);
        let device = served.open();
        let mut writes = numbered_writes(&device, 400);
        let (device, (sender, receiver)) = (&Background::new(device, drop).unwrap(), mpsc::channel());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let (share, sender) = (writes.by_ref().take(100).collect::<Vec<_>>(), &sender);
                scope.spawn(move || {
                    for (request, sender) in share.into_iter().zip(std::iter::repeat(sender.clone())) {
                        device.submit(request, move |done| sender.send(done).unwrap()).unwrap();
                    }
                });
            }
        });
        let mut tags: Vec<_> = receiver
            .iter()
            .take(400)
            .map(|done| done.into_result().unwrap().tag)
            .collect();
        tags.sort_unstable();
        assert!(tags.into_iter().eq(0..400) && (0..400).all(|index| served.disk.block(index) == numbered(index)));
    }
}

#[test]
fn one_request_spans_a_hundred_allocations() {
    for mode in [Mode::Extended, Mode::Stock] {
        let served = Served::new(mode);
        let mut device = served.open();
        let segment = |index| Segment {
            offset: offset(index),
            buffer: one_block(&device),
        };
        let request = Request::write_gathered((0..100).map(segment));
        device.run(request).into_result().unwrap();
        assert!((0..100).all(|index| served.disk.block(index) == numbered(0)));
    }
}

#[test]
fn an_allocation_over_the_limit_fails_alone_and_dropped_ones_make_room() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    let mut read = || device.run(Request::read(0, one_block(&device))).into_result();
    let mut kept: Vec<_> = (0..1024).map(|_| read().unwrap()).collect();
    assert!(matches!(read(), Err(Error::BufferRefused)));
    kept.pop();
    read().unwrap();
}

#[test]
fn one_buffer_serves_many_servers_that_come_and_go() {
    let first = Served::new(Mode::Extended);
    let mut kept = first.open();
    let mut buffer = Buffer::new(BLOCK).unwrap();
    for (index, mode) in MODES.into_iter().enumerate() {
        let added = Served::new(mode);
        buffer.copy_from_slice(&numbered(index));
        let request = added
            .open()
            .run(Request::write(offset(index), buffer))
            .into_result()
            .unwrap();
        assert_eq!(added.disk.block(index), numbered(index));
        drop(added);
        buffer = kept
            .run(request)
            .into_result()
            .unwrap()
            .into_segments()
            .next()
            .unwrap()
            .buffer;
        assert_eq!(first.disk.block(index), numbered(index));
    }
}

#[test]
fn a_bad_range_fails_its_whole_request_and_no_other() {
    for mode in [Mode::Extended, Mode::Stock] {
        let served = Served::new(mode);
        let mut device = served.open();
        for (at, bytes) in [
            (1, BLOCK),
            (0, 100),
            (0, 0),
            (DISK_BYTES as u64, BLOCK),
            (u64::MAX - 511, 2 * BLOCK),
        ] {
            let bad = Segment {
                offset: at,
                buffer: device.allocate(bytes).unwrap(),
            };
            let request = Request::write_gathered([
                Segment {
                    offset: 0,
                    buffer: one_block(&device),
                },
                bad,
            ]);
            assert!(
                matches!(device.run(request).result, Err(Error::BadRange)),
                "{bytes} at {at}"
            );
        }
        assert!(matches!(
            device.run(Request::read_scattered([])).result,
            Err(Error::Unsupported(_))
        ));
        assert_eq!(served.disk.data.arrived(), 0);
        device
            .run(Request::write((DISK_BYTES - BLOCK) as u64, one_block(&device)))
            .into_result()
            .unwrap();
        served.disk.data.fail();
        assert!(matches!(
            device.run(Request::read(0, one_block(&device))).result,
            Err(Error::DeviceFault)
        ));
    }
}

#[test]
fn either_side_can_make_it_read_only() {
    let by_server = Served::adjusted(Mode::Extended, |served| served.export.read_only = true);
    for served in [
        by_server,
        Served::adjusted(Mode::Stock, |served| served.config.access = Access::Read),
    ] {
        let mut device = served.open();
        for request in [Request::write(0, one_block(&device)), Request::unmap(0, BLOCK as u64)] {
            assert!(matches!(device.run(request).result, Err(Error::NotPermitted)));
        }
        device.run(Request::read(0, one_block(&device))).into_result().unwrap();
    }
}

#[test]
fn a_wrong_cookie_or_id_is_refused() {
    for mode in MODES {
        let mut served = Served::adjusted(mode, |served| served.export.cookie = Some("sesame".into()));
        for (id, cookie) in [("11", ""), ("11", "sesam"), ("12", "sesame")] {
            (served.config.id, served.config.cookie) = (id.into(), cookie.into());
            assert!(
                matches!(Device::open(&served.config, &served.options), Err(Error::Refused)),
                "{id} {cookie}"
            );
        }
        served.config.id = "11".into();
        served.open();
    }
}
