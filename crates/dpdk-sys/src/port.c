// Configuring a port, and reading its state. lib.rs describes each function and structure.

#include <errno.h>
#include <stdbool.h>

#include <rte_ethdev.h>

#define HASHED (RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_IPV6 | RTE_ETH_RSS_NONFRAG_IPV4_TCP | RTE_ETH_RSS_NONFRAG_IPV6_TCP)
#define OFFLOADS (RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_TSO)

struct capabilities {
    uint16_t queues;
    bool rss;
    bool ip_checksum;
    bool tcp_checksum;
    bool tso;
};

struct port_config {
    bool hashes;
    bool interrupts;
    uint16_t queues;
    uint16_t receive_slots;
    uint16_t send_slots;
};

int tasio_port_capabilities(uint16_t port, struct capabilities *out)
{
    struct rte_eth_dev_info info;
    int result = rte_eth_dev_info_get(port, &info);
    if (result != 0)
        return result;
    *out = (struct capabilities){
        .queues = RTE_MIN(info.max_rx_queues, info.max_tx_queues),
        .rss = info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_TCP,
        .ip_checksum = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_IPV4_CKSUM,
        .tcp_checksum = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_CKSUM,
        .tso = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_TSO,
    };
    return 0;
}

int tasio_port_configure(uint16_t port, struct port_config *config, struct rte_mempool *pool)
{
    struct rte_eth_dev_info info;
    int result = rte_eth_dev_info_get(port, &info);
    if (result != 0)
        return result;
    struct rte_eth_conf conf = {
        .txmode.offloads = info.tx_offload_capa & OFFLOADS,
        .intr_conf.rxq = config->interrupts,
    };
    if (config->hashes) {
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        conf.rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & HASHED;
    }
    result = rte_eth_dev_configure(port, config->queues, config->queues, &conf);
    if (result == 0)
        result = rte_eth_dev_adjust_nb_rx_tx_desc(port, &config->receive_slots, &config->send_slots);
    int node = rte_eth_dev_socket_id(port);
    for (uint16_t queue = 0; result == 0 && queue < config->queues; queue++) {
        result = rte_eth_rx_queue_setup(port, queue, config->receive_slots, node, NULL, pool);
        if (result == 0)
            result = rte_eth_tx_queue_setup(port, queue, config->send_slots, node, NULL);
    }
    return result;
}

bool tasio_port_is_up(uint16_t port)
{
    struct rte_eth_link link;
    int result = rte_eth_link_get_nowait(port, &link);
    return result == 0 ? link.link_status == RTE_ETH_LINK_UP : result == -ENOTSUP;
}

uint64_t tasio_port_missed(uint16_t port)
{
    struct rte_eth_stats stats;
    return rte_eth_stats_get(port, &stats) == 0 ? stats.imissed + stats.ierrors : 0;
}

int tasio_queue_interrupt_into(uint16_t port, uint16_t queue, int epoll)
{
    return rte_eth_dev_rx_intr_ctl_q(port, queue, epoll, RTE_INTR_EVENT_ADD, NULL);
}
