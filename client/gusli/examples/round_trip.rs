//! Writes to a device and reads back in each of the three ways: `round_trip 'CONFIG LINE'`.

use kantele_gusli::{Background, Device, DeviceConfig, Options, Request, Segment};

const BLOCK: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let text = std::env::args()
        .nth(1)
        .ok_or("give a config line, such as '11 N W N /run/gusli.sock cookie'")?;
    let mut device = Device::open(
        DeviceConfig::parse(&text)?.first().ok_or("the config is empty")?,
        &Options::default(),
    )?;
    let mut buffers = device.allocate(4 * BLOCK)?.into_chunks(BLOCK);

    // Blocking: one request writes two blocks that lie apart.
    let segments = buffers.by_ref().zip([0, 8]).take(2).map(|(mut buffer, block)| {
        buffer.fill(b'a' + block);
        Segment {
            offset: u64::from(block) * BLOCK as u64,
            buffer,
        }
    });
    device.run(Request::write_gathered(segments)).into_result()?;

    // Polled.
    device.submit(Request::read(0, buffers.next().unwrap()))?;
    let request = device.wait(None).expect("a request is outstanding").into_result()?;
    assert_eq!(request.segments()[0].buffer[..], [b'a'; BLOCK]);

    // With a callback.
    let (device, (sender, receiver)) = (Background::new(device, drop)?, std::sync::mpsc::channel());
    device.submit(Request::read(8 * BLOCK as u64, buffers.next().unwrap()), move |done| {
        drop(sender.send(done))
    })?;
    assert_eq!(receiver.recv()?.into_result()?.segments()[0].buffer[..], [b'i'; BLOCK]);

    println!("read back what was written to {}", device.info().name);
    Ok(())
}
