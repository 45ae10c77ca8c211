//! Data gets where it should, in every way of asking.

use std::sync::mpsc;

use kantele_gusli::{Access, Background, Buffer, Completion, Device, Error, Request, Segment};

use crate::fixture::*;

/// Runs random reads and writes of whole units, one at a time, and compares the reads with a model.
pub fn matches_a_model(device: &mut Device, unit_bytes: usize) {
    let mut random = fastrand::Rng::with_seed(3);
    let mut model = vec![0; 4 << 20];
    let model_units = model.len() / unit_bytes;
    for _ in 0..30 {
        // Every order of magnitude is as likely as any other.
        let magnitude = 1 << random.usize(..model_units.ilog2() as usize);
        let bytes = random.usize(magnitude..2 * magnitude) * unit_bytes;
        let start = random.usize(..model_units) * unit_bytes;
        let span = start..model.len().min(start + bytes);
        let mut buffer = device.allocate(span.len()).unwrap();
        random.fill(&mut buffer);
        if random.bool() {
            model[span].copy_from_slice(&buffer);
            succeed(device, Request::write(start as u64, buffer));
        } else {
            let read = succeed(device, Request::read(start as u64, buffer));
            assert!(into_buffer(read)[..] == model[span]);
        }
    }
}

/// Writes numbered blocks all over the device in one request, and reads them into the same buffers in reverse.
pub fn scatters_ten_thousand_ranges(device: &mut Device) {
    const COUNT: usize = 10_000;
    // A prime that does not divide the count gives each block a place of its own.
    let place = |index: usize| offset(index * 7919 % COUNT * 3);
    let segments = numbered_blocks(device, COUNT)
        .enumerate()
        .map(|(index, buffer)| Segment {
            offset: place(index),
            buffer,
        });
    let mut segments: Vec<_> = succeed(device, Request::write_gathered(segments))
        .into_segments()
        .collect();
    segments.reverse();
    for (index, segment) in segments.iter_mut().enumerate() {
        segment.offset = place(index);
    }
    let read = succeed(device, Request::read_scattered(segments));
    for (index, segment) in read.segments().iter().enumerate() {
        assert_eq!(segment.buffer[..], numbered(index));
    }
}

pub fn keeps_thousands_in_flight(device: &mut Device) {
    for request in numbered_writes(device, 3000) {
        device.enqueue(request).unwrap();
    }
    all_succeed(device, 3000);
    let buffer = device.allocate(3000 * BLOCK).unwrap();
    let read = succeed(device, Request::read(0, buffer));
    for (index, block) in into_buffer(read).chunks(BLOCK).enumerate() {
        assert_eq!(block, numbered(index));
    }
}

#[test]
fn blocking_polled_and_scattered_io_direct_and_bounced() {
    let mut cases = MODES.map(|mode| (mode, Route::Direct)).to_vec();
    cases.push((Mode::Extended, Route::Bounced));
    for (mode, route) in cases {
        let served = Served::adjusted(mode, |served| served.disk = Disk::new(DISK_BYTES, route));
        let mut device = served.open();
        assert_eq!(device.info().is_stock, mode != Mode::Extended);
        assert_eq!(device.info().bytes, DISK_BYTES as u64);
        matches_a_model(&mut device, BLOCK);
        scatters_ten_thousand_ranges(&mut device);
        keeps_thousands_in_flight(&mut device);
        assert_eq!(served.disk.block(2999), numbered(2999));
    }
}

fn submit_with_callbacks(device: &Background, requests: Vec<Request>, completions: &mpsc::Sender<Completion>) {
    for request in requests {
        let completions = completions.clone();
        let callback = move |done| completions.send(done).unwrap();
        device.submit(request, callback).unwrap();
    }
}

#[test]
fn callbacks_from_many_threads() {
    for mode in MODES {
        let served = Served::adjusted(mode, |served| served.options.requests_max = 8);
        let device = served.open();
        let mut writes = numbered_writes(&device, 400);
        let device = Background::new(device, drop).unwrap();
        let (sender, receiver) = mpsc::channel();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let share = writes.by_ref().take(100).collect();
                scope.spawn(|| submit_with_callbacks(&device, share, &sender));
            }
        });
        let completions = receiver.iter().take(400);
        let mut tags: Vec<_> = completions.map(|done| done.into_result().unwrap().tag).collect();
        tags.sort_unstable();
        assert!(tags.into_iter().eq(0..400));
        for index in 0..400 {
            assert_eq!(served.disk.block(index), numbered(index));
        }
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
        succeed(&mut device, request);
        for index in 0..100 {
            assert_eq!(served.disk.block(index), numbered(0));
        }
    }
}

#[test]
fn an_allocation_over_the_limit_fails_alone_and_dropped_ones_make_room() {
    let served = Served::new(Mode::Extended);
    let mut device = served.open();
    let mut kept: Vec<_> = (0..1024).map(|_| read_first_block(&mut device).unwrap()).collect();
    assert!(matches!(read_first_block(&mut device), Err(Error::BufferRefused)));
    kept.pop();
    read_first_block(&mut device).unwrap();
}

#[test]
fn one_buffer_serves_many_servers_that_come_and_go() {
    let lasting = Served::new(Mode::Extended);
    let mut lasting_device = lasting.open();
    let mut buffer = Buffer::new(BLOCK).unwrap();
    for (index, mode) in MODES.into_iter().enumerate() {
        let passing = Served::new(mode);
        buffer.copy_from_slice(&numbered(index));
        let request = succeed(&mut passing.open(), Request::write(offset(index), buffer));
        assert_eq!(passing.disk.block(index), numbered(index));
        drop(passing);

        buffer = into_buffer(succeed(&mut lasting_device, request));
        assert_eq!(lasting.disk.block(index), numbered(index));
    }
}

#[test]
fn a_bad_range_fails_its_whole_request_and_no_other() {
    let bad_ranges = [
        (1, BLOCK),
        (0, 100),
        (0, 0),
        (DISK_BYTES as u64, BLOCK),
        (u64::MAX - 511, 2 * BLOCK),
    ];
    for mode in [Mode::Extended, Mode::Stock] {
        let served = Served::new(mode);
        let mut device = served.open();
        for (offset, bytes) in bad_ranges {
            let good = Segment {
                offset: 0,
                buffer: one_block(&device),
            };
            let bad = Segment {
                offset,
                buffer: device.allocate(bytes).unwrap(),
            };
            let done = device.run(Request::write_gathered([good, bad]));
            assert!(matches!(done.result, Err(Error::BadRange)), "{bytes} at {offset}");
        }
        let without_segments = device.run(Request::read_scattered([]));
        assert!(matches!(without_segments.result, Err(Error::Unsupported(_))));
        assert_eq!(served.disk.data.arrived(), 0);

        let last_block = Request::write((DISK_BYTES - BLOCK) as u64, one_block(&device));
        succeed(&mut device, last_block);
        served.disk.data.fail();
        assert!(matches!(read_first_block(&mut device), Err(Error::DeviceFault)));
    }
}

#[test]
fn either_side_can_make_it_read_only() {
    let by_server = Served::adjusted(Mode::Extended, |served| served.export.read_only = true);
    let by_client = Served::adjusted(Mode::Stock, |served| served.config.access = Access::Read);
    for served in [by_server, by_client] {
        let mut device = served.open();
        for request in [Request::write(0, one_block(&device)), Request::unmap(0, BLOCK as u64)] {
            assert!(matches!(device.run(request).result, Err(Error::NotPermitted)));
        }
        read_first_block(&mut device).unwrap();
    }
}

#[test]
fn a_wrong_cookie_or_id_is_refused() {
    for mode in MODES {
        let mut served = Served::adjusted(mode, |served| served.export.cookie = Some("sesame".into()));
        for (id, cookie) in [("11", ""), ("11", "sesam"), ("12", "sesame")] {
            served.config.id = id.into();
            served.config.cookie = cookie.into();
            let opened = Device::open(&served.config, &served.options);
            assert!(matches!(opened, Err(Error::Refused)), "{id} {cookie}");
        }
        served.config.id = "11".into();
        served.config.cookie = "sesame".into();
        served.open();
    }
}
