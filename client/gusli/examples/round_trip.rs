//! Writes to a device and reads back in each of the three ways: `round_trip 'CONFIG LINE'`.

use kantele_gusli::{Background, Device, DeviceConfig, Options, Request, Segment};

const BLOCK: usize = 4096;
const FAR_OFFSET: u64 = 8 * BLOCK as u64;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let usage = "give a config line, such as '11 N W N /run/gusli.sock cookie'";
    let text = std::env::args().nth(1).ok_or(usage)?;
    let configs = DeviceConfig::parse(&text)?;
    let config = configs.first().ok_or("the config is empty")?;
    let mut device = Device::open(config, &Options::default())?;

    // One allocation, split into a buffer for each block.
    let mut buffers = device.allocate(4 * BLOCK)?.into_chunks(BLOCK);
    let mut next_buffer = || buffers.next().expect("there are four buffers");

    // Blocking: one request writes two blocks that lie apart.
    let segments = [(0, b'a'), (FAR_OFFSET, b'b')].map(|(offset, letter)| {
        let mut buffer = next_buffer();
        buffer.fill(letter);
        Segment { offset, buffer }
    });
    device.run(Request::write_gathered(segments)).into_result()?;

    // Polled.
    device.submit(Request::read(0, next_buffer()))?;
    let completion = device.wait(None).expect("a request is outstanding");
    let request = completion.into_result()?;
    assert_eq!(request.segments()[0].buffer[..], [b'a'; BLOCK]);

    // With a callback, which runs on the device's own thread.
    let device = Background::new(device, drop)?;
    let (sender, receiver) = std::sync::mpsc::channel();
    device.submit(Request::read(FAR_OFFSET, next_buffer()), move |completion| {
        sender.send(completion).expect("the main thread is waiting");
    })?;
    let request = receiver.recv()?.into_result()?;
    assert_eq!(request.segments()[0].buffer[..], [b'b'; BLOCK]);

    println!("read back what was written to {}", device.info().name);
    Ok(())
}
