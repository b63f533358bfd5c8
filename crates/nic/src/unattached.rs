//! A BPF classifier that is attached to nothing, and is run on single frames for what its helpers can do.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::Object;
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_prog_type};

/// Makes a call of `bpf`, whose attributes are zero but for those that `fill` sets.
///
/// # Safety
/// The addresses among them are valid for this command.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<(i32, bpf_attr)> {
    // SAFETY: the attributes are plain integers, and the caller vouches for their addresses.
    unsafe {
        let mut attributes = std::mem::zeroed();
        fill(&mut attributes);
        let result = libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>());
        let result = i32::try_from(result).ok().filter(|&result| result >= 0);
        Ok((result.ok_or_else(io::Error::last_os_error)?, attributes))
    }
}

/// The address and the length of a buffer, or zeros for an empty one.
fn describe<T>(buffer: *const [T]) -> (u64, u32) {
    let len = (buffer.len() * size_of::<T>()).try_into().unwrap_or(0);
    (if len == 0 { 0 } else { buffer.expose_provenance() as u64 }, len)
}

pub(crate) struct Unattached(OwnedFd);

impl Unattached {
    /// Loads an object's one function. `aya`'s loader would first read all of the kernel's types, which takes tens of
    /// megabytes, and these programs use none.
    pub(crate) fn load(object: &[u8]) -> io::Result<Self> {
        let object = Object::parse(object).map_err(io::Error::other)?;
        let code = &object.functions.values().next().ok_or(io::ErrorKind::NotFound)?.instructions;
        let count = code.len().try_into().map_err(io::Error::other)?;
        // SAFETY: the addresses are of that many instructions and of a C string. The result is a new descriptor.
        unsafe {
            let (program, _) = bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
                let load = &mut attributes.__bindgen_anon_3;
                load.prog_type = bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS as u32;
                load.insns = code.as_ptr().expose_provenance() as u64;
                load.insn_cnt = count;
                load.license = c"MIT".as_ptr().expose_provenance() as u64;
            })?;
            Ok(Self(OwnedFd::from_raw_fd(program)))
        }
    }

    /// Runs it on a frame, with these first words of `struct __sk_buff`, and gives its result. The frame as it leaves it
    /// is copied to `changed`, unless that is empty.
    pub(crate) fn run(&self, frame: &[u8], context: &[u32], changed: &mut [u8]) -> io::Result<u32> {
        // SAFETY: the addresses are of that many bytes, and the command leaves its result in these same attributes.
        unsafe {
            let (_, attributes) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attributes| {
                let test = &mut attributes.test;
                test.prog_fd = self.0.as_raw_fd().cast_unsigned();
                (test.data_in, test.data_size_in) = describe(frame);
                (test.ctx_in, test.ctx_size_in) = describe(context);
                (test.data_out, test.data_size_out) = describe(std::ptr::from_mut(changed));
            })?;
            Ok(attributes.test.retval)
        }
    }
}
