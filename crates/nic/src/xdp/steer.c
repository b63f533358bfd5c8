// Chooses, for each received frame, between the service's AF_XDP socket and the kernel.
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

enum { FRAGMENT_OFFSET = 0x1fff, ARP_TARGET_OFFSET = 24 };
enum { TCP_SYN = 0x02, TCP_ACK = 0x10 };
enum { ICMP_UNREACHABLE = 3, ICMP_TIME_EXCEEDED = 11, ICMP_PARAMETER_PROBLEM = 12, ICMP_HEADER_LEN = 8 };
enum { ICMPV6_FIRST_ERROR = 1, ICMPV6_LAST_ERROR = 4, ICMPV6_SOLICITATION = 135, ICMPV6_ADVERTISEMENT = 136 };
// RFC 8200, 4.1, lists five that may come before TCP in the clear.
enum { MOST_EXTENSION_HEADERS = 6, FRAGMENT_OFFSET_V6 = 0xfff8 };
// The value of a wildcard listener's claim has a bit for each kind of listener on the port.
enum { ANY_IPV4 = 1, ANY_IPV6 = 2, ANY_OF_BOTH = 4 };

static void *(*map_lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;
static long (*map_update)(void *map, const void *key, const void *value, __u64 flags) =
    (void *)BPF_FUNC_map_update_elem;
static long (*redirect_map)(void *map, __u64 key, __u64 fallback) = (void *)BPF_FUNC_redirect_map;
static struct bpf_sock *(*skc_lookup_tcp)(void *frame, void *tuple, __u32 len, __u64 netns, __u64 flags) =
    (void *)BPF_FUNC_skc_lookup_tcp;
static long (*sk_release)(void *socket) = (void *)BPF_FUNC_sk_release;
static long (*xdp_load_bytes)(void *frame, __u32 offset, void *into, __u32 len) =
    (void *)BPF_FUNC_xdp_load_bytes;
static __u64 (*xdp_get_buff_len)(void *frame) = (void *)BPF_FUNC_xdp_get_buff_len;

// IPv4 is in its mapped form.
struct address {
    __u64 high, low;
};

// These begin as the two forms of struct bpf_sock_tuple do. In a claim, zero means "any".
struct tuple {
    struct address remote_ip, local_ip;
    __u64 ports;
};

struct tuple_v4 {
    __u64 ips, ports;
};

enum { TUPLE_LEN = 36, TUPLE_V4_LEN = 12 };

struct header_tcp {
    __be16 source, destination;
    __be32 sequence, acknowledgment;
    __u8 data_offset, flags;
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

struct length_limit {
    __u64 longest_frame, frames_over;
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

struct map sockets SECTION("maps") = {BPF_MAP_TYPE_XSKMAP, sizeof(__u32), sizeof(int), 1024, 0};
struct map claims SECTION("maps") = {BPF_MAP_TYPE_HASH, TUPLE_LEN, 1, 1 << 20, BPF_F_NO_PREALLOC};
struct map host_addresses SECTION("maps") = {BPF_MAP_TYPE_HASH, sizeof(struct address), 1, 1 << 16,
                                             BPF_F_NO_PREALLOC};
struct map limit SECTION("maps") = {BPF_MAP_TYPE_ARRAY, sizeof(__u32), sizeof(struct length_limit), 1, 0};
// The service's connections whose four-tuple the kernel still holds in TIME_WAIT.
struct map reopened SECTION("maps") = {BPF_MAP_TYPE_LRU_HASH, TUPLE_LEN, 1, 1 << 16, 0};

INLINE struct address mapped(__be32 ip) {
    return (struct address){0, JOIN(32, NETWORK32(0xffff), ip)};
}

// The address is the second half of the number in memory, so this shifts it down or leaves it, as the byte order needs.
INLINE __be32 unmapped(const struct address *ip) {
    return ip->low / JOIN(32, 0, 1);
}

INLINE int is_v4(const struct address *ip) {
    return !ip->high && (ip->low & JOIN(32, ~0u, 0)) == mapped(0).low;
}

INLINE int is_link_local(const struct address *ip) {
    return (ip->high & JOIN(32, NETWORK32(0xffc00000), 0)) == JOIN(32, NETWORK32(0xfe800000), 0);
}

INLINE __u8 claim_on(struct address local_ip, __u64 ports) {
    struct tuple claim = {.local_ip = local_ip, .ports = ports & PORTS(0, 0xffff)};
    __u8 *value = map_lookup(&claims, &claim);
    return value ? *value : 0;
}

INLINE int is_owned(struct address ip) {
    return claim_on(ip, 0);
}

INLINE int has_listener(const struct tuple *tuple) {
    // A program could not answer such a peer without its interface, which only the kernel reports.
    if (is_link_local(&tuple->remote_ip))
        return 0;
    __u8 covering = ANY_OF_BOTH | (is_v4(&tuple->local_ip) ? ANY_IPV4 : ANY_IPV6);
    if (claim_on((struct address){0}, tuple->ports) & covering &&
        map_lookup(&host_addresses, &tuple->local_ip))
        return 1;
    return claim_on(tuple->local_ip, tuple->ports);
}

INLINE __u32 kernel_state(struct xdp_md *frame, struct tuple *tuple) {
    struct bpf_sock *socket;
    if (is_v4(&tuple->local_ip)) {
        struct tuple_v4 v4 = {JOIN(32, unmapped(&tuple->remote_ip), unmapped(&tuple->local_ip)), tuple->ports};
        socket = skc_lookup_tcp(frame, &v4, TUPLE_V4_LEN, BPF_F_CURRENT_NETNS, 0);
    } else {
        socket = skc_lookup_tcp(frame, tuple, TUPLE_LEN, BPF_F_CURRENT_NETNS, 0);
    }
    if (!socket)
        return BPF_TCP_CLOSE;
    __u32 state = socket->state;
    sk_release(socket);
    return state;
}

INLINE int is_our_connection(struct xdp_md *frame, struct tuple *tuple, int is_opening) {
    if (map_lookup(&claims, tuple))
        return 1;
    if (!has_listener(tuple))
        return 0;
    __u32 state = kernel_state(frame, tuple);
    if (state != BPF_TCP_TIME_WAIT)
        return state == BPF_TCP_LISTEN || state == BPF_TCP_CLOSE;
    // The end of the kernel's old connection is the kernel's. A new connection is ours from its SYN on:
    // left to the kernel it would end in TIME_WAIT too, and a busy client would never be accelerated.
    __u64 present = ~0ull;
    return is_opening ? map_update(&reopened, tuple, &present, BPF_ANY) == 0 : map_lookup(&reopened, tuple) != 0;
}

INLINE int is_our_segment(struct xdp_md *frame, struct address source, struct address destination,
                          __u32 offset) {
    ROOM_FOR(struct header_tcp) tcp = {0};
    if (!READ(frame, offset, tcp))
        return 0;
    struct tuple tuple = {source, destination, PORTS(tcp.value.source, tcp.value.destination)};
    return is_our_connection(frame, &tuple, (tcp.value.flags & (TCP_SYN | TCP_ACK)) == TCP_SYN);
}

// The same for a segment that an ICMP error quotes, which went the other way.
INLINE int is_our_quote(struct xdp_md *frame, struct address source, struct address destination,
                        __u32 offset) {
    ROOM_FOR(struct ports) ports = {0};
    if (!READ(frame, offset, ports))
        return 0;
    struct tuple tuple = {destination, source, PORTS(ports.value.destination, ports.value.source)};
    return is_our_connection(frame, &tuple, 0);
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

// In both families a first fragment is steered like a whole packet. Without it the kernel cannot put one
// of our segments together, to which it would answer with a reset.
INLINE int is_our_packet_v4(struct xdp_md *frame) {
    ROOM_FOR(struct iphdr) ip = {0};
    if (!READ(frame, ETH_HLEN, ip))
        return 0;
    if (is_owned(mapped(ip.value.daddr)))
        return 1;
    if (ip.value.frag_off & NETWORK16(FRAGMENT_OFFSET))
        return 0;
    __u32 offset = ETH_HLEN + ip.value.ihl * 4;
    if (ip.value.protocol == IPPROTO_TCP)
        return is_our_segment(frame, mapped(ip.value.saddr), mapped(ip.value.daddr), offset);
    return ip.value.protocol == IPPROTO_ICMP && is_our_icmp_v4(frame, &ip.value, offset);
}

INLINE int is_extension(__u8 protocol) {
    return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING || protocol == IPPROTO_FRAGMENT ||
           protocol == IPPROTO_DSTOPTS;
}

INLINE int is_our_packet_v6(struct xdp_md *frame) {
    ROOM_FOR(struct header_v6) ip = {0};
    if (!READ(frame, ETH_HLEN, ip))
        return 0;
    if (is_owned(ip.value.destination))
        return 1;
    __u32 offset = ETH_HLEN + sizeof(ip.value);
    __u8 protocol = ip.value.next_header;
#pragma unroll
    for (int count = 0; count < MOST_EXTENSION_HEADERS && is_extension(protocol); count++) {
        ROOM_FOR(struct extension_header) header = {0};
        int is_fragment = protocol == IPPROTO_FRAGMENT;
        if (!READ(frame, offset, header) || (is_fragment && header.value.fragment & NETWORK16(FRAGMENT_OFFSET_V6)))
            return 0;
        offset += 8 + (is_fragment ? 0 : 8 * header.value.extra_words);
        protocol = header.value.next_header;
    }
    if (protocol == IPPROTO_TCP)
        return is_our_segment(frame, ip.value.source, ip.value.destination, offset);
    return protocol == IPPROTO_ICMPV6 && is_our_icmp_v6(frame, offset);
}

INLINE int is_our_frame(struct xdp_md *frame) {
    ROOM_FOR(__be16) ether_type = {0};
    ROOM_FOR(__be32) target = {0};
    if (!READ(frame, 2 * ETH_ALEN, ether_type))
        return 0;
    if (ether_type.value == NETWORK16(ETH_P_IP))
        return is_our_packet_v4(frame);
    if (ether_type.value == NETWORK16(ETH_P_IPV6))
        return is_our_packet_v6(frame);
    return ether_type.value == NETWORK16(ETH_P_ARP) && READ(frame, ETH_HLEN + ARP_TARGET_OFFSET, target) &&
           is_owned(mapped(target.value));
}

SECTION("xdp") int tasio_steer(struct xdp_md *frame) {
    if (!is_our_frame(frame))
        return XDP_PASS;
    __u64 first = 0;
    struct length_limit *length = map_lookup(&limit, &first);
    if (length && xdp_get_buff_len(frame) > length->longest_frame) {
        __sync_fetch_and_add(&length->frames_over, 1);
        return XDP_DROP;
    }
    return redirect_map(&sockets, frame->rx_queue_index, XDP_PASS);
}

char _license[] SECTION("license") = "MIT";
