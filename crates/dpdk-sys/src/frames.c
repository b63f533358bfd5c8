// The packet path, which DPDK has as inline functions. lib.rs describes each function and structure.

#include <stdbool.h>

#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_mbuf.h>
#include <rte_tcp.h>

struct view {
    const uint8_t *data;
    uint32_t len;
};

struct rte_mempool *tasio_pool_create(const char *name, uint32_t count, uint32_t cache, uint16_t room, int node)
{
    return rte_pktmbuf_pool_create(name, count, cache, 0, RTE_PKTMBUF_HEADROOM + room, node);
}

struct rte_mbuf *tasio_buffer_take(struct rte_mempool *pool, uint8_t **data)
{
    struct rte_mbuf *buffer = rte_pktmbuf_alloc(pool);
    if (buffer)
        *data = rte_pktmbuf_mtod(buffer, uint8_t *);
    return buffer;
}

void tasio_buffer_set_len(struct rte_mbuf *buffer, uint16_t len)
{
    buffer->pkt_len = buffer->data_len = len;
}

bool tasio_buffer_offload(struct rte_mbuf *buffer, uint16_t port, uint16_t queue, uint16_t mss, bool ip_checksum)
{
    struct rte_ether_hdr *link = rte_pktmbuf_mtod(buffer, struct rte_ether_hdr *);
    bool is_v4 = link->ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4);
    void *ip = link + 1;
    buffer->l2_len = sizeof *link;
    buffer->l3_len = is_v4 ? sizeof(struct rte_ipv4_hdr) : sizeof(struct rte_ipv6_hdr);
    struct rte_tcp_hdr *tcp = RTE_PTR_ADD(ip, buffer->l3_len);
    buffer->l4_len = (tcp->data_off >> 4) * 4;
    buffer->ol_flags = RTE_MBUF_F_TX_TCP_CKSUM | (is_v4 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6);
    if (buffer->data_len > buffer->l2_len + buffer->l3_len + buffer->l4_len + mss) {
        buffer->ol_flags |= RTE_MBUF_F_TX_TCP_SEG;
        buffer->tso_segsz = mss;
        // DPDK wants the length left out of the pseudo-header of a segment for TSO.
        tcp->cksum = is_v4 ? rte_ipv4_phdr_cksum(ip, buffer->ol_flags) : rte_ipv6_phdr_cksum(ip, buffer->ol_flags);
        // virtio has no such offload, and its host needs the header's checksum as it is.
        if (is_v4 && ip_checksum) {
            buffer->ol_flags |= RTE_MBUF_F_TX_IP_CKSUM;
            ((struct rte_ipv4_hdr *)ip)->hdr_checksum = 0;
        }
    }
    return rte_eth_tx_prepare(port, queue, &buffer, 1) == 1;
}

void tasio_buffer_gather(const struct rte_mbuf *buffer, uint8_t *target, uint32_t len)
{
    for (uint32_t piece; buffer; buffer = buffer->next, target += piece, len -= piece) {
        piece = RTE_MIN(len, buffer->data_len);
        memcpy(target, rte_pktmbuf_mtod(buffer, void *), piece);
    }
}

uint16_t tasio_receive(uint16_t port, uint16_t queue, struct rte_mbuf **buffers, struct view *views, uint16_t max)
{
    uint16_t count = rte_eth_rx_burst(port, queue, buffers, max);
    for (uint16_t i = 0; i < count; i++) {
        const uint8_t *data = rte_pktmbuf_mtod(buffers[i], uint8_t *);
        rte_prefetch0(data);
        views[i] = (struct view){buffers[i]->nb_segs == 1 ? data : NULL, buffers[i]->pkt_len};
    }
    return count;
}

uint16_t tasio_send(uint16_t port, uint16_t queue, struct rte_mbuf **buffers, uint16_t count)
{
    return rte_eth_tx_burst(port, queue, buffers, count);
}
