//! Files, with no server.

use std::io::ErrorKind;

use kantele_gusli::{Access, Device, DeviceConfig, Error, Location, Options, Request};

use crate::fixture::*;
use crate::io::{keeps_thousands_in_flight, matches_a_model, scatters_ten_thousand_ranges};

/// The config of a file that does not exist yet. It is on a disk, since a file system in memory may have no direct I/O.
fn new_file() -> (tempfile::TempDir, DeviceConfig) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let config = DeviceConfig::new("file", Location::File(folder.path().join("file")));
    (folder, config)
}

#[test]
fn by_io_uring_and_by_threads() {
    for fast_paths in [true, false] {
        let (folder, mut config) = new_file();
        let mut options = Options::default();
        options.fast_paths = fast_paths;
        let mut device = Device::open(&config, &options).unwrap();
        matches_a_model(&mut device, 1);
        scatters_ten_thousand_ranges(&mut device);
        keeps_thousands_in_flight(&mut device);
        succeed(&mut device, Request::unmap(0, 4096));
        succeed(&mut device, Request::flush());
        let contents = std::fs::read(folder.path().join("file")).unwrap();
        assert_eq!(contents[8 * BLOCK..9 * BLOCK], numbered(8));

        config.location = Location::File(folder.path().join("direct"));
        config.direct = true;
        let mut device = Device::open(&config, &options).unwrap();
        matches_a_model(&mut device, 4096);
        assert!(matches!(read_first_block(&mut device), Err(Error::BadRange)));
    }
}

/// What the system said when it refused to open a device.
fn refusal(opened: Result<Device, Error>) -> ErrorKind {
    match opened {
        Err(Error::System { cause, .. }) => cause.kind(),
        Err(other) => panic!("opening failed with: {other}"),
        Ok(_) => panic!("the device was opened"),
    }
}

#[test]
fn access_is_as_the_config_says() {
    let (_folder, mut config) = new_file();
    let mut open = |access| {
        config.access = access;
        Device::open(&config, &Options::default())
    };
    assert_eq!(refusal(open(Access::Read)), ErrorKind::NotFound);
    let alone = open(Access::Exclusive).unwrap();
    assert_eq!(refusal(open(Access::Write)), ErrorKind::ResourceBusy);
    drop(alone);

    let mut reader = open(Access::Read).unwrap();
    open(Access::Write).unwrap();
    assert_eq!(refusal(open(Access::Exclusive)), ErrorKind::ResourceBusy);
    assert!(matches!(write_first_block(&mut reader), Err(Error::NotPermitted)));
}

#[test]
fn a_failure_keeps_its_cause() {
    let open = |location| Device::open(&DeviceConfig::new("1", location), &Options::default()).unwrap();
    let mut full = open(Location::BlockDevice("/dev/full".into()));
    let failure = write_first_block(&mut full).unwrap_err();
    assert!(failure.to_string().contains("No space left"), "{failure}");

    let flush = open(Location::Failing).run(Request::flush());
    assert!(matches!(flush.result, Err(Error::DeviceFault)));
}
