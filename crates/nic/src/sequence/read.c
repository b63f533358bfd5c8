// Reads the sequence numbers of a TCP socket, in any network namespace, without disturbing it.
//
// It is attached to nothing. sequence.rs runs it on a made-up frame that holds the question, and then the answer.

#include <linux/bpf.h>

static long (*load_bytes)(void *frame, __u32 offset, void *into, __u32 len) = (void *)BPF_FUNC_skb_load_bytes;
static long (*store_bytes)(void *frame, __u32 offset, const void *from, __u32 len, __u64 flags) =
    (void *)BPF_FUNC_skb_store_bytes;
static struct bpf_sock *(*sk_lookup_tcp)(void *frame, void *tuple, __u32 len, __u64 netns, __u64 flags) =
    (void *)BPF_FUNC_sk_lookup_tcp;
static struct bpf_tcp_sock *(*tcp_sock)(struct bpf_sock *socket) = (void *)BPF_FUNC_tcp_sock;
static long (*sk_release)(void *socket) = (void *)BPF_FUNC_sk_release;

// The frame begins with an Ethernet header of zeros.
enum { START = 16 };

// Both are written 8 bytes at a time, for the reason that xdp/steer.c gives.
struct question {
    __s32 namespace;
    __u32 is_ipv4;
    struct bpf_sock_tuple tuple;
} __attribute__((aligned(8)));

struct answer {
    __u64 receive_next, bytes_received, unacknowledged, bytes_acked, send_next;
};

// The result is 1 if the socket is there, and established.
__attribute__((section("classifier"), used)) int tasio_sequence(struct __sk_buff *frame) {
    struct question question;
    __builtin_memset(&question, 0, sizeof question);
    struct answer answer = {0};
    if (load_bytes(frame, START, &question, sizeof question)) return 0;
    struct bpf_sock *socket =
        question.is_ipv4
            ? sk_lookup_tcp(frame, &question.tuple, sizeof question.tuple.ipv4, question.namespace, 0)
            : sk_lookup_tcp(frame, &question.tuple, sizeof question.tuple.ipv6, question.namespace, 0);
    if (!socket) return 0;
    struct bpf_tcp_sock *tcp = tcp_sock(socket);
    int is_found = 0;
    if (tcp && socket->state == BPF_TCP_ESTABLISHED) {
        answer = (struct answer){tcp->rcv_nxt, *(volatile __u64 *)&tcp->bytes_received, tcp->snd_una,
                                 *(volatile __u64 *)&tcp->bytes_acked, tcp->snd_nxt};
        is_found = 1;
    }
    sk_release(socket);
    return is_found && !store_bytes(frame, START, &answer, sizeof answer, 0);
}
