//! Files, with no server.

use kantele_gusli::{Access, Device, DeviceConfig, Error, Location, Options, Request};

use crate::fixture::*;
use crate::io::{keeps_thousands_in_flight, matches_a_model, scatters_ten_thousand_ranges};

/// On a disk, since a file system in memory may have no direct I/O.
fn new_file() -> (tempfile::TempDir, DeviceConfig) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let config = DeviceConfig::new("file", Location::File(folder.path().join("file")));
    (folder, config)
}

#[test]
fn by_io_uring_and_by_threads() {
    for fast_paths in [true, false] {
        let ((folder, mut config), mut options) = (new_file(), Options::default());
        options.fast_paths = fast_paths;
        let mut device = Device::open(&config, &options).unwrap();
        matches_a_model(&mut device, 1);
        scatters_ten_thousand_ranges(&mut device);
        keeps_thousands_in_flight(&mut device);
        device.run(Request::unmap(0, 4096)).into_result().unwrap();
        device.run(Request::flush()).into_result().unwrap();
        assert_eq!(
            std::fs::read(folder.path().join("file")).unwrap()[8 * BLOCK..][..BLOCK],
            numbered(8)
        );

        (config.location, config.direct) = (Location::File(folder.path().join("direct")), true);
        let mut device = Device::open(&config, &options).unwrap();
        matches_a_model(&mut device, 4096);
        assert!(matches!(
            device.run(Request::read(0, one_block(&device))).result,
            Err(Error::BadRange)
        ));
    }
}

#[test]
fn access_is_as_the_config_says() {
    let ((_folder, mut config), options) = (new_file(), Options::default());
    let mut open = |access| {
        config.access = access;
        Device::open(&config, &options)
    };
    assert!(open(Access::Read).is_err(), "reading created the file");
    let alone = open(Access::Exclusive).unwrap();
    assert!(open(Access::Write).is_err());
    drop(alone);
    let mut reader = open(Access::Read).unwrap();
    assert!(open(Access::Write).is_ok() && open(Access::Exclusive).is_err());
    assert!(matches!(
        reader.run(Request::write(0, one_block(&reader))).result,
        Err(Error::NotPermitted)
    ));
}

#[test]
fn a_failure_keeps_its_cause() {
    let open = |location| Device::open(&DeviceConfig::new("1", location), &Options::default()).unwrap();
    let mut full = open(Location::BlockDevice("/dev/full".into()));
    let failure = full.run(Request::write(0, one_block(&full))).result.unwrap_err();
    assert!(failure.to_string().contains("No space left"), "{failure}");
    assert!(matches!(
        open(Location::Failing).run(Request::flush()).result,
        Err(Error::DeviceFault)
    ));
}
