// Puts a frame on an interface, as if it had arrived there or were to leave by it.
//
// It is attached to nothing. inject.rs runs it on the frame, with the interface and the direction in the control block.

#include <linux/bpf.h>

static long (*clone_redirect)(void *frame, __u32 interface, __u64 flags) = (void *)BPF_FUNC_clone_redirect;

__attribute__((section("classifier"), used)) int tasio_redirect(struct __sk_buff *frame) {
    return clone_redirect(frame, frame->cb[0], frame->cb[1]);
}
