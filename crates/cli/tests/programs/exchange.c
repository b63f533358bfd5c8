// Sends small and large messages to itself over TCP, copies them, and prints "right" if they are.
// An argument names one more thing to do, for a checking tool to judge.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { LARGE = 1 << 20 };
static int near, far, shared;

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) {
    return "verbosity=0";
}
#endif

static int is_carried(size_t size, int set) {
    char *sent = malloc(size), *received = malloc(size), *copy = malloc(size);
    for (size_t i = 0; i < size; i++) sent[i] = i % 251;
    for (size_t written = 0, taken = 0; taken < size;) {
        long count = send(near, sent + written, size - written, MSG_DONTWAIT);
        written += count > 0 ? count : 0;
        if (epoll_wait(set, &(struct epoll_event){0}, 1, 10000) != 1) exit(3);
        if ((count = read(far, received + taken, size - taken)) <= 0) exit(4);
        taken += count;
    }
    memcpy(copy, received, size);
    int is_same = !memcmp(copy, sent, size);
    free(sent), free(received), free(copy);
    return is_same;
}

// Only the connection orders this thread's write before the other's read.
static void *hand_over(void *unused) {
    shared = 1;
    return write(near, "x", 1) == 1 ? unused : NULL;
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0), set = epoll_create1(0);
    near = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (void *)&address, sizeof address) || listen(server, 1) ||
        getsockname(server, (void *)&address, &(socklen_t){sizeof address}) ||
        connect(near, (void *)&address, sizeof address) || (far = accept(server, NULL, NULL)) < 0 ||
        epoll_ctl(set, EPOLL_CTL_ADD, far, &(struct epoll_event){.events = EPOLLIN}))
        return 2;
    for (int turn = 0; turn < 24; turn++)
        if (!is_carried(turn % 2 ? LARGE : 10, set)) return 1;
    const char *extra = count > 1 ? words[1] : "";
    char *volatile small = malloc(8), byte;
    volatile size_t size = 16;
    if (!strcmp(extra, "overflow_by_read") && (write(near, &address, size) < 0 || read(far, small, size) < 0))
        return 5;
    if (!strcmp(extra, "overlap")) memcpy(small, small + 1, size / 4);
    if (!strcmp(extra, "leak"))
        for (int turn = 0; turn < 100; turn++) small = malloc(8);
    if (!strcmp(extra, "threads")) {
        pthread_t thread;
        pthread_create(&thread, NULL, hand_over, NULL);
        if (read(far, &byte, 1) != 1 || shared != 1) return 6;
        pthread_join(thread, NULL);
    }
    free(small);
    return write(1, "right\n", 6) != 6;
}
