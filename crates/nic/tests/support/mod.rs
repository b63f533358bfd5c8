//! Drives a device as the service does, sleeping whenever there is nothing to do.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tasio_nic::Queue;

/// Long enough that reaching it means a lost wake-up, not a slow machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

/// Whether a descriptor of the device becomes readable within `timeout`.
pub(crate) fn is_readable(device: &dyn Queue, timeout: Duration) -> bool {
    let descriptors = device.descriptors();
    let mut waits: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| poll(&mut waits, Some(&Timespec::try_from(timeout).unwrap()))).unwrap() > 0
}

/// Sleeps until the device has something to do.
pub(crate) fn sleep(device: &mut dyn Queue) {
    if device.prepare_to_sleep() {
        assert!(is_readable(device, PATIENCE), "the device slept through its work");
        device.woke();
        device.handle_readable();
    }
}

/// The frames that are waiting now.
pub(crate) fn drain(device: &mut dyn Queue) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    while device.receive(&mut |frames| all.extend(frames.iter().map(|frame| frame.to_vec()))) > 0 {}
    all
}

/// At least one frame, waiting for it if need be.
pub(crate) fn receive(device: &mut dyn Queue) -> Vec<Vec<u8>> {
    let start = Instant::now();
    loop {
        let frames = drain(device);
        if !frames.is_empty() {
            return frames;
        }
        assert!(start.elapsed() < PATIENCE, "no frame came");
        sleep(device);
    }
}

/// Commits a frame, waiting for room if need be.
pub(crate) fn send(device: &mut dyn Queue, frame: &[u8]) {
    let start = Instant::now();
    loop {
        if let Some(buffer) = device.next_frame() {
            buffer[..frame.len()].copy_from_slice(frame);
            return device.commit(frame.len());
        }
        assert!(start.elapsed() < PATIENCE, "no room came");
        sleep(device);
    }
}
