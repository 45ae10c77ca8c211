//! When a write completes.

use kantele_gusli::{Error, Request};

use crate::fixture::*;

#[test]
fn writes_wait_for_a_flush_that_began_after_them_and_share_it() {
    for mode in [Mode::Extended, Mode::Stock] {
        let served = Served::new(mode);
        let (mut device, disk) = (served.open(), &served.disk);
        let mut writes = numbered_writes(&device, 101);
        disk.flushes.close();
        device.submit(writes.next().unwrap()).unwrap();
        nothing_completes_until(&mut device, || disk.flushes.arrived() == 1);
        writes.for_each(|request| device.submit(request).unwrap());
        nothing_completes_until(&mut device, || disk.block(100) == numbered(100));

        device
            .run(Request::read(0, one_block(&device)).with_tag(999))
            .into_result()
            .unwrap();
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
    assert!(matches!(
        device.run(Request::write(0, one_block(&device))).result,
        Err(Error::DeviceFault)
    ));
    assert!(matches!(
        device.run(Request::flush()).result,
        Err(Error::Unsupported(_))
    ));
}

#[test]
fn write_back_flushes_only_when_asked() {
    let served = Served::adjusted(Mode::Extended, |served| served.export.write_back = true);
    let mut device = served.open();
    device.run(Request::write(0, one_block(&device))).into_result().unwrap();
    device.run(Request::unmap(offset(1), offset(8))).into_result().unwrap();
    assert_eq!((served.disk.data.arrived(), served.disk.flushes.arrived()), (2, 0));
    device.run(Request::flush()).into_result().unwrap();
    assert_eq!(served.disk.flushes.arrived(), 1);
}
