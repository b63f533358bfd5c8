// Chooses, for each received frame, between the service's AF_XDP socket and the kernel. Two more programs keep the
// kernel from acting on a frame of a connection that the service has taken over, if one reaches it anyway.
//
// Without CAP_PERFMON the verifier refuses arithmetic on packet pointers, uninitialised variables and, in Linux 6.1, a
// store to part of a stack slot that holds a known value. So headers are copied with bpf_xdp_load_bytes (Linux 5.18)
// into zeroed variables, and the stack is written only 8 bytes at a time.
// steering.rs fills the maps, and mirrors their keys and values.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/in6.h>

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define ROOM_FOR(type) union { __u64 words[(sizeof(type) + 7) / 8]; type value; }
#define READ(frame, offset, room) (xdp_load_bytes(frame, offset, &(room), sizeof((room).value)) == 0)
// JOIN gives the number whose bytes in memory are those of two numbers of so many bits.
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define NETWORK16(value) __builtin_bswap16(value)
#define NETWORK32(value) __builtin_bswap32(value)
#define JOIN(bits, first, second) ((__u64)(second) << (bits) | (first))
#else
#define NETWORK16(value) (value)
#define NETWORK32(value) (value)
#define JOIN(bits, first, second) ((__u64)(first) << (bits) | (second))
#endif
#define PORTS(remote, local) JOIN(32, JOIN(16, remote, local), 0)

enum { FRAGMENT_OFFSET = 0x1fff, ARP_TARGET_OFFSET = 24, FAMILY_V4 = 2 };
enum { TCP_SYN = 0x02, TCP_ACK = 0x10, TCP_ECE_OR_CWR = 0xc0 };
// The header with timestamps is 8 words long, and the low bits of that byte are flags.
enum { PLAIN_DATA_OFFSET = 8 << 4, OFFSET_FLAGS = 0x0f };
enum { ICMP_UNREACHABLE = 3, ICMP_TIME_EXCEEDED = 11, ICMP_PARAMETER_PROBLEM = 12, ICMP_HEADER_LEN = 8 };
enum { ICMPV6_FIRST_ERROR = 1, ICMPV6_LAST_ERROR = 4, ICMPV6_SOLICITATION = 135, ICMPV6_ADVERTISEMENT = 136 };
// RFC 8200, 4.1, lists five that may come before TCP in the clear.
enum { MOST_EXTENSION_HEADERS = 6, FRAGMENT_OFFSET_V6 = 0xfff8 };
// What has been seen of a kernel socket's frames.
enum { WHOLE, UNFINISHED, OVERSIZED, ELSEWHERE, STRAY };

static void *(*map_lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;
static long (*map_delete)(void *map, const void *key) = (void *)BPF_FUNC_map_delete_elem;
static long (*redirect_map)(void *map, __u64 key, __u64 fallback) = (void *)BPF_FUNC_redirect_map;
static long (*ring_output)(void *map, const void *data, __u64 len, __u64 flags) = (void *)BPF_FUNC_ringbuf_output;
static __u64 (*socket_cookie)(void *packet) = (void *)BPF_FUNC_get_socket_cookie;
static long (*assign_socket)(void *lookup, void *socket, __u64 flags) = (void *)BPF_FUNC_sk_assign;
static long (*release_socket)(void *socket) = (void *)BPF_FUNC_sk_release;
static long (*xdp_load_bytes)(void *frame, __u32 offset, void *into, __u32 len) =
    (void *)BPF_FUNC_xdp_load_bytes;
static __u64 (*xdp_get_buff_len)(void *frame) = (void *)BPF_FUNC_xdp_get_buff_len;

// IPv4 is in its mapped form.
struct address {
    __u64 high, low;
};

// The claim on a whole address has only `local_ip`.
struct tuple {
    struct address remote_ip, local_ip;
    __u64 ports;
};

enum { TUPLE_LEN = 36 };

// The key of a verdict on SYNs. The first word has the length of the prefix in bits, and then the port.
struct syn_key {
    __u64 length_and_port;
    struct address local_ip, remote_ip;
};

// The high half of `kind` is the receive queue of a whole frame.
struct sighting {
    __u64 cookie, kind;
};

struct header_tcp {
    __be16 source, destination;
    __be32 sequence, acknowledgment;
    __u8 data_offset, flags;
    __be16 window, checksum;
};

struct ports {
    __be16 source, destination;
};

struct header_v6 {
    __be32 version_class_and_label;
    __be16 payload_len;
    __u8 next_header, hop_limit;
    struct address source, destination;
};

struct extension_header {
    __u8 next_header, extra_words;
    __be16 fragment;
};

struct status {
    __u64 interface, longest_frame, oversized_frames, denied_syns;
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

struct map sockets SECTION("maps") = {BPF_MAP_TYPE_XSKMAP, sizeof(__u32), sizeof(int), 1024, 0};
// A value that is not zero is a socket's cookie: the next frame is only reported, and goes to the kernel.
// Each frame reads one of its buckets, so it has no more of them than the service has claims.
struct map claims SECTION("maps") = {BPF_MAP_TYPE_HASH, TUPLE_LEN, sizeof(__u64), 1 << 16, BPF_F_NO_PREALLOC};
struct map syn_verdicts SECTION("maps") = {BPF_MAP_TYPE_LPM_TRIE, sizeof(struct syn_key), 1, 1 << 20,
                                           BPF_F_NO_PREALLOC};
struct map status SECTION("maps") = {BPF_MAP_TYPE_ARRAY, sizeof(__u32), sizeof(struct status), 1, 0};
struct map sightings SECTION("maps") = {BPF_MAP_TYPE_RINGBUF, 0, 0, 1 << 18, 0};
struct map black_hole SECTION("maps") = {BPF_MAP_TYPE_SOCKMAP, sizeof(__u32), sizeof(int), 1, 0};

INLINE struct address mapped(__be32 ip) {
    return (struct address){0, JOIN(32, NETWORK32(0xffff), ip)};
}

INLINE int is_owned(struct address ip) {
    struct tuple claim = {.local_ip = ip};
    return map_lookup(&claims, &claim) != 0;
}

INLINE struct status *get_status(void) {
    __u64 first = 0;
    return map_lookup(&status, &first);
}

INLINE void report(__u64 cookie, __u64 kind) {
    struct sighting sighting = {cookie, kind};
    ring_output(&sightings, &sighting, sizeof sighting, 0);
}

// The sum of a number's 16-bit words, in ones' complement.
INLINE __u64 fold(__u64 sum) {
    sum = (sum >> 32) + (sum & 0xffffffff);
#pragma unroll
    for (int round = 0; round < 3; round++)
        sum = (sum >> 16) + (sum & 0xffff);
    return sum;
}

// What a sender that leaves the checksum to its hardware puts in that field.
INLINE __u64 pseudo_header_sum(const struct tuple *tuple, __u16 len) {
    return fold(fold(tuple->remote_ip.high) + fold(tuple->remote_ip.low) + fold(tuple->local_ip.high) +
                fold(tuple->local_ip.low) + NETWORK16(IPPROTO_TCP) + NETWORK16(len));
}

// Says whether the service would have got this frame whole, if it had claimed it.
INLINE void judge(struct xdp_md *frame, const struct tuple *tuple, const struct header_tcp *tcp, __u16 len,
                  __u64 cookie) {
    struct status *status = get_status();
    __u64 queue = JOIN(32, frame->rx_queue_index, 0);
    // A connection that is signed, or has accurate ECN, never shows a plain frame, and so stays with the kernel.
    if (!status || tcp->data_offset > PLAIN_DATA_OFFSET || tcp->data_offset & OFFSET_FLAGS ||
        tcp->flags & (TCP_SYN | TCP_ECE_OR_CWR))
        return;
    if (frame->ingress_ifindex != status->interface || !map_lookup(&sockets, &queue))
        report(cookie, ELSEWHERE);
    else if (xdp_get_buff_len(frame) > status->longest_frame)
        report(cookie, OVERSIZED);
    else
        report(cookie, tcp->checksum == pseudo_header_sum(tuple, len) ? UNFINISHED : WHOLE | (__u64)frame->rx_queue_index << 32);
    map_delete(&claims, tuple);
}

INLINE int choose_for_syn(const struct tuple *tuple, __be16 port) {
    __u32 bits = 8 * (sizeof(struct syn_key) - sizeof bits);
    struct syn_key key = {JOIN(32, bits, JOIN(16, port, 0)), tuple->local_ip, tuple->remote_ip};
    __u8 *is_allowed = map_lookup(&syn_verdicts, &key);
    struct status *status = get_status();
    if (!is_allowed || *is_allowed || !status)
        return XDP_PASS;
    __sync_fetch_and_add(&status->denied_syns, 1);
    return XDP_DROP;
}

// The segment lies between these two offsets of the frame.
INLINE int choose_for_segment(struct xdp_md *frame, struct address source, struct address destination, __u32 offset,
                              __u32 end) {
    ROOM_FOR(struct header_tcp) tcp = {0};
    if (!READ(frame, offset, tcp))
        return XDP_PASS;
    struct tuple tuple = {source, destination, PORTS(tcp.value.source, tcp.value.destination)};
    __u64 *watched = map_lookup(&claims, &tuple);
    if (watched && !*watched)
        return XDP_REDIRECT;
    if (watched)
        judge(frame, &tuple, &tcp.value, end - offset, *watched);
    return (tcp.value.flags & (TCP_SYN | TCP_ACK)) == TCP_SYN ? choose_for_syn(&tuple, tcp.value.destination) : XDP_PASS;
}

INLINE int redirect_if(int is_ours) {
    return is_ours ? XDP_REDIRECT : XDP_PASS;
}

// Whether the segment that an ICMP error quotes, which went the other way, is of a claimed flow.
INLINE int is_our_quote(struct xdp_md *frame, struct address source, struct address destination, __u32 offset) {
    ROOM_FOR(struct ports) ports = {0};
    if (!READ(frame, offset, ports))
        return 0;
    struct tuple tuple = {destination, source, PORTS(ports.value.destination, ports.value.source)};
    __u64 *watched = map_lookup(&claims, &tuple);
    return watched && !*watched;
}

INLINE int is_our_icmp_v4(struct xdp_md *frame, const struct iphdr *ip, __u32 offset) {
    ROOM_FOR(__u8) type = {0};
    ROOM_FOR(struct iphdr) quoted = {0};
    if (!READ(frame, offset, type) ||
        (type.value != ICMP_UNREACHABLE && type.value != ICMP_TIME_EXCEEDED && type.value != ICMP_PARAMETER_PROBLEM))
        return 0;
    offset += ICMP_HEADER_LEN;
    return READ(frame, offset, quoted) && quoted.value.protocol == IPPROTO_TCP && quoted.value.saddr == ip->daddr &&
           is_our_quote(frame, mapped(quoted.value.saddr), mapped(quoted.value.daddr), offset + quoted.value.ihl * 4);
}

INLINE int is_our_icmp_v6(struct xdp_md *frame, __u32 offset) {
    ROOM_FOR(__u8) type = {0};
    ROOM_FOR(struct address) target = {0};
    ROOM_FOR(struct header_v6) quoted = {0};
    if (!READ(frame, offset, type))
        return 0;
    offset += ICMP_HEADER_LEN;
    if (type.value == ICMPV6_SOLICITATION || type.value == ICMPV6_ADVERTISEMENT)
        return READ(frame, offset, target) && is_owned(target.value);
    return type.value >= ICMPV6_FIRST_ERROR && type.value <= ICMPV6_LAST_ERROR && READ(frame, offset, quoted) &&
           quoted.value.next_header == IPPROTO_TCP &&
           is_our_quote(frame, quoted.value.source, quoted.value.destination, offset + sizeof(quoted.value));
}

// In both families a first fragment is steered like a whole packet.
INLINE int choose_v4(struct xdp_md *frame) {
    ROOM_FOR(struct iphdr) ip = {0};
    if (!READ(frame, ETH_HLEN, ip))
        return XDP_PASS;
    if (is_owned(mapped(ip.value.daddr)))
        return XDP_REDIRECT;
    if (ip.value.frag_off & NETWORK16(FRAGMENT_OFFSET))
        return XDP_PASS;
    __u32 offset = ETH_HLEN + ip.value.ihl * 4, end = ETH_HLEN + NETWORK16(ip.value.tot_len);
    if (ip.value.protocol == IPPROTO_TCP)
        return choose_for_segment(frame, mapped(ip.value.saddr), mapped(ip.value.daddr), offset, end);
    return redirect_if(ip.value.protocol == IPPROTO_ICMP && is_our_icmp_v4(frame, &ip.value, offset));
}

INLINE int is_extension(__u8 protocol) {
    return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING || protocol == IPPROTO_FRAGMENT ||
           protocol == IPPROTO_DSTOPTS;
}

INLINE int choose_v6(struct xdp_md *frame) {
    ROOM_FOR(struct header_v6) ip = {0};
    if (!READ(frame, ETH_HLEN, ip))
        return XDP_PASS;
    if (is_owned(ip.value.destination))
        return XDP_REDIRECT;
    __u32 offset = ETH_HLEN + sizeof(ip.value), end = offset + NETWORK16(ip.value.payload_len);
    __u8 protocol = ip.value.next_header;
#pragma unroll
    for (int count = 0; count < MOST_EXTENSION_HEADERS && is_extension(protocol); count++) {
        ROOM_FOR(struct extension_header) header = {0};
        int is_fragment = protocol == IPPROTO_FRAGMENT;
        if (!READ(frame, offset, header) || (is_fragment && header.value.fragment & NETWORK16(FRAGMENT_OFFSET_V6)))
            return XDP_PASS;
        offset += 8 + (is_fragment ? 0 : 8 * header.value.extra_words);
        protocol = header.value.next_header;
    }
    if (protocol == IPPROTO_TCP)
        return choose_for_segment(frame, ip.value.source, ip.value.destination, offset, end);
    return redirect_if(protocol == IPPROTO_ICMPV6 && is_our_icmp_v6(frame, offset));
}

INLINE int choose(struct xdp_md *frame) {
    ROOM_FOR(__be16) ether_type = {0};
    ROOM_FOR(__be32) target = {0};
    if (!READ(frame, 2 * ETH_ALEN, ether_type))
        return XDP_PASS;
    if (ether_type.value == NETWORK16(ETH_P_IP))
        return choose_v4(frame);
    if (ether_type.value == NETWORK16(ETH_P_IPV6))
        return choose_v6(frame);
    return redirect_if(ether_type.value == NETWORK16(ETH_P_ARP) && READ(frame, ETH_HLEN + ARP_TARGET_OFFSET, target) &&
                       is_owned(mapped(target.value)));
}

// A claimed frame that the service cannot have goes to the kernel, where a frozen socket reports it.
SECTION("xdp") int tasio_steer(struct xdp_md *frame) {
    int action = choose(frame);
    if (action != XDP_REDIRECT)
        return action;
    struct status *status = get_status();
    if (!status || frame->ingress_ifindex != status->interface)
        return XDP_PASS;
    if (xdp_get_buff_len(frame) > status->longest_frame) {
        __sync_fetch_and_add(&status->oversized_frames, 1);
        return XDP_PASS;
    }
    return redirect_map(&sockets, frame->rx_queue_index, XDP_PASS);
}

SECTION("socket") int tasio_freeze(struct __sk_buff *packet) {
    report(socket_cookie(packet), STRAY);
    return 0;
}

#define ADDRESS_V6(words) (struct address){JOIN(32, words[0], words[1]), JOIN(32, words[2], words[3])}

// The kernel runs this for a segment that has no connected socket, and would answer it with a reset. A claimed
// connection has none for a moment as it is thawed, so its segments go to a listener that drops everything.
SECTION("sk_lookup") int tasio_absorb(volatile struct bpf_sk_lookup *lookup) {
    if (lookup->protocol != IPPROTO_TCP)
        return SK_PASS;
    struct tuple tuple = {ADDRESS_V6(lookup->remote_ip6), ADDRESS_V6(lookup->local_ip6),
                          PORTS((__be16)lookup->remote_port, NETWORK16((__u16)lookup->local_port))};
    if (lookup->family == FAMILY_V4) {
        tuple.remote_ip = mapped(lookup->remote_ip4);
        tuple.local_ip = mapped(lookup->local_ip4);
    }
    __u64 first = 0, *watched = map_lookup(&claims, &tuple);
    void *listener = watched && !*watched ? map_lookup(&black_hole, &first) : 0;
    if (listener) {
        assign_socket((void *)lookup, listener, BPF_SK_LOOKUP_F_REPLACE);
        release_socket(listener);
    }
    return SK_PASS;
}

char _license[] SECTION("license") = "MIT";
