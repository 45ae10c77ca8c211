//! When a write completes.

use kantele_gusli::{Error, Request};

use crate::fixture::*;

#[test]
fn writes_wait_for_a_flush_that_began_after_them_and_share_it() {
    for mode in [Mode::Extended, Mode::Stock] {
        let served = Served::new(mode);
        let mut device = served.open();
        let disk = &served.disk;
        let mut writes = numbered_writes(&device, 101);
        disk.flushes.close();
        device.submit(writes.next().unwrap()).unwrap();
        nothing_completes_until(&mut device, || disk.flushes.arrived() == 1);
        for request in writes {
            device.submit(request).unwrap();
        }
        nothing_completes_until(&mut device, || disk.block(100) == numbered(100));

        // A read waits for no flush, so it overtakes all the writes.
        let read = Request::read(0, one_block(&device)).with_tag(999);
        succeed(&mut device, read);
        assert!(device.poll().is_none());
        disk.flushes.open();
        all_succeed(&mut device, 101);
        assert_eq!(disk.flushes.arrived(), 2);
    }
}

#[test]
fn a_failed_flush_fails_its_writes() {
    let served = Served::new(Mode::Stock);
    let mut device = served.open();
    served.disk.flushes.fail();
    assert!(matches!(write_first_block(&mut device), Err(Error::DeviceFault)));
    let stock_flush = device.run(Request::flush());
    assert!(matches!(stock_flush.result, Err(Error::Unsupported(_))));
}

#[test]
fn write_back_flushes_only_when_asked() {
    let served = Served::adjusted(Mode::Extended, |served| served.export.write_back = true);
    let mut device = served.open();
    write_first_block(&mut device).unwrap();
    succeed(&mut device, Request::unmap(offset(1), offset(8)));
    assert_eq!(served.disk.data.arrived(), 2);
    assert_eq!(served.disk.flushes.arrived(), 0);
    succeed(&mut device, Request::flush());
    assert_eq!(served.disk.flushes.arrived(), 1);
}
