//! Gives the kernel frames, which pass its firewall and its policies as an interface's own do.

use std::io;

use aya::include_bytes_aligned;

use crate::unattached::Unattached;

/// Where `cb` lies among the words of `struct __sk_buff`.
const CONTROL_BLOCK: usize = 12;

const INGRESS: u32 = 1;

/// The loaded program of `inject/redirect.c`. A frame that it cannot deliver is lost, as on a network.
pub struct Injector(Unattached);

impl Injector {
    /// Loads it, which needs `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn open() -> io::Result<Self> {
        Unattached::load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/redirect.o"))).map(Self)
    }

    /// Has the kernel receive a frame on this interface. In the generic mode, the XDP program may see it first.
    pub fn receive(&self, interface: u32, frame: &[u8]) {
        self.redirect(interface, INGRESS, frame);
    }

    /// Has the kernel send a frame by this interface.
    pub fn send(&self, interface: u32, frame: &[u8]) {
        self.redirect(interface, 0, frame);
    }

    fn redirect(&self, interface: u32, flags: u32, frame: &[u8]) {
        let mut context = [0; CONTROL_BLOCK + 2];
        context[CONTROL_BLOCK..].copy_from_slice(&[interface, flags]);
        let _ = self.0.run(frame, &context, &mut []);
    }
}
