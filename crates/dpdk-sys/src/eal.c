// DPDK's environment: its log, its threads and its list of devices. lib.rs describes each function.

#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>

#include <rte_dev.h>
#include <rte_ethdev.h>
#include <rte_interrupts.h>
#include <rte_lcore.h>
#include <rte_log.h>

int tasio_log_to(cookie_write_function_t *write)
{
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write});
    return stream ? rte_openlog_stream(stream) : -ENOMEM;
}

int tasio_errno(void)
{
    return rte_errno;
}

bool tasio_register_thread(void)
{
    return rte_lcore_id() == LCORE_ID_ANY && rte_thread_register() == 0;
}

int tasio_call_when_readable(int fd, rte_intr_callback_fn call)
{
    struct rte_intr_handle *handle = rte_intr_instance_alloc(RTE_INTR_INSTANCE_F_PRIVATE);
    if (!handle)
        return -ENOMEM;
    rte_intr_fd_set(handle, fd);
    rte_intr_type_set(handle, RTE_INTR_HANDLE_EXT);
    int result = rte_intr_callback_register(handle, call, NULL);
    rte_intr_instance_free(handle);
    return result;
}

void tasio_clear_interrupt(int epoll)
{
    struct rte_epoll_event event;
    rte_epoll_wait(epoll, &event, 1, 0);
}

int tasio_find_port(const char *device)
{
    uint16_t port;
    RTE_ETH_FOREACH_DEV(port) {
        struct rte_eth_dev_info info;
        if (rte_eth_dev_info_get(port, &info) == 0 && strcmp(rte_dev_name(info.device), device) == 0)
            return port;
    }
    return -ENODEV;
}
