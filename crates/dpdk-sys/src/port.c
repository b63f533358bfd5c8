// Configuring a port, and reading its state. lib.rs describes each function and structure.

#include <errno.h>
#include <stdbool.h>

#include <rte_ethdev.h>

#define HASHED (RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_IPV6 | RTE_ETH_RSS_NONFRAG_IPV4_TCP | RTE_ETH_RSS_NONFRAG_IPV6_TCP)
#define OFFLOADS (RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_CKSUM | RTE_ETH_TX_OFFLOAD_TCP_TSO)

struct capabilities {
    uint16_t queues;
    uint16_t table_len;
    uint8_t key_len;
    bool rss;
    bool ip_checksum;
    bool tcp_checksum;
    bool tso;
};

struct port_config {
    uint8_t *key;
    uint8_t key_len;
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
        .table_len = info.reta_size,
        .key_len = info.hash_key_size,
        .rss = info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_TCP,
        .ip_checksum = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_IPV4_CKSUM,
        .tcp_checksum = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_CKSUM,
        .tso = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_TSO,
    };
    return 0;
}

const char *tasio_port_driver(uint16_t port)
{
    struct rte_eth_dev_info info;
    return rte_eth_dev_info_get(port, &info) == 0 && info.driver_name ? info.driver_name : "";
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
    if (config->key) {
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        conf.rx_adv_conf.rss_conf = (struct rte_eth_rss_conf){
            .rss_key = config->key,
            .rss_key_len = config->key_len,
            .rss_hf = info.flow_type_rss_offloads & HASHED,
        };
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

bool tasio_port_has_key(uint16_t port, const uint8_t *key, uint8_t len)
{
    uint8_t held[UINT8_MAX] = {0};
    struct rte_eth_rss_conf conf = {.rss_key = held, .rss_key_len = len};
    int result = rte_eth_dev_rss_hash_conf_get(port, &conf);
    if (result == 0 && memcmp(held, key, len) != 0) {
        memcpy(held, key, len);
        conf.rss_key_len = len;
        result = rte_eth_dev_rss_hash_update(port, &conf) ?: rte_eth_dev_rss_hash_conf_get(port, &conf);
        return result == 0 && memcmp(held, key, len) == 0;
    }
    return result == 0 || result == -ENOTSUP;
}

int tasio_port_exchange_table(uint16_t port, uint16_t *table, uint16_t len, bool write)
{
    enum { GROUP = RTE_ETH_RETA_GROUP_SIZE };
    struct rte_eth_rss_reta_entry64 groups[len / GROUP];
    for (size_t i = 0; i < RTE_DIM(groups); i++) {
        groups[i].mask = UINT64_MAX;
        memcpy(groups[i].reta, table + i * GROUP, sizeof groups[i].reta);
    }
    if (write)
        return rte_eth_dev_rss_reta_update(port, groups, len);
    int result = rte_eth_dev_rss_reta_query(port, groups, len);
    for (size_t i = 0; i < RTE_DIM(groups); i++)
        memcpy(table + i * GROUP, groups[i].reta, sizeof groups[i].reta);
    return result;
}

uint32_t tasio_port_speed(uint16_t port)
{
    enum { IF_UNKNOWN = RTE_ETH_SPEED_NUM_1G };
    struct rte_eth_link link;
    int result = rte_eth_link_get_nowait(port, &link);
    if (result != 0)
        return result == -ENOTSUP ? IF_UNKNOWN : 0;
    if (link.link_status == RTE_ETH_LINK_DOWN)
        return 0;
    bool is_known = link.link_speed != RTE_ETH_SPEED_NUM_NONE && link.link_speed != RTE_ETH_SPEED_NUM_UNKNOWN;
    return is_known ? link.link_speed : IF_UNKNOWN;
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
