// Sends checked bytes both ways on one connection while it is forced back to the kernel again and again.
//
// Usage: switches SEED COUNT                      both ends, on this host
//        switches SEED COUNT accept|connect ADDRESS PORT FILE   one end, which shares its counts with the other in FILE
// Each end is a process with a reading thread, a writing thread and one that forces the give-backs. Readers block in
// read, poll or epoll. Now and then a forked child reads or writes in a thread's place, or is killed while it holds the
// socket. The program prints how many give-backs found the connection spliced, and fails on a wrong byte or a stall.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LONGEST = 300000, PERIOD = 65521, STALL_SECONDS = 20 };

// Both processes and their children see this.
static struct {
    atomic_long switches, sent[2], received[2];
    atomic_bool is_listening, is_over;
} *shared;
static int connection, side, wanted;
static bool has_both_ends;
static unsigned char pattern[PERIOD + LONGEST];
static _Thread_local uint64_t state;

static unsigned below(unsigned limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static void require(bool holds, const char *what) {
    if (holds) return;
    dprintf(2, "side %d cannot %s after %ld switches: %m\n", side, what, shared->switches);
    _exit(1);
}

static size_t some_length(void) {
    return 1 + below(below(200) ? below(4) ? 64 : 5000 : LONGEST);
}

static bool write_some(void) {
    ssize_t count = write(connection, pattern + shared->sent[side] % PERIOD, some_length());
    require(count > 0, "write");
    shared->sent[side] += count;
    return true;
}

static bool read_some(void) {
    static unsigned char room[LONGEST];
    ssize_t count = read(connection, room, some_length() * 4 % LONGEST + 1);
    require(count >= 0, "read");
    require(!memcmp(room, pattern + shared->received[side] % PERIOD, count), "trust the bytes");
    shared->received[side] += count;
    return count != 0;
}

// Makes a call in this thread, or now and then in a forked child.
static bool here_or_in_child(bool (*call)(void)) {
    if (below(3000)) return call();
    pid_t child = fork();
    if (!child) _exit(call() ? 0 : 2);
    int status;
    require(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) != 1, "use a child");
    return !status;
}

static void *write_all(void *seed) {
    state = (uintptr_t)seed;
    while (!shared->is_over) {
        here_or_in_child(write_some);
        // Between hosts a switch waits for the wire to empty, and many connections share the CPUs.
        if (!has_both_ends) usleep(below(2000));
        else if (!below(4)) usleep(below(100));
    }
    require(!shutdown(connection, SHUT_WR), "shut down");
    return NULL;
}

static void *read_all(void *seed) {
    state = (uintptr_t)seed;
    int set = epoll_create1(0);
    require(!epoll_ctl(set, EPOLL_CTL_ADD, connection, &(struct epoll_event){EPOLLIN, {0}}), "use epoll");
    do {
        int way = below(3);
        if (way == 1) require(poll(&(struct pollfd){connection, POLLIN, 0}, 1, -1) == 1, "poll");
        if (way == 2) require(epoll_wait(set, &(struct epoll_event){0}, 1, -1) == 1, "wait for an event");
        // The writer blocks meanwhile, once the buffers are full.
        if (!below(5000)) usleep(20000);
    } while (here_or_in_child(read_some));
    return NULL;
}

// The file at a spliced connection's number is not its socket, which `fstat` still describes.
static bool is_spliced(void) {
    char path[32];
    struct stat at_number, socket;
    sprintf(path, "/proc/self/fd/%d", connection);
    return !stat(path, &at_number) && !fstat(connection, &socket) && at_number.st_ino != socket.st_ino;
}

static void force_switches(void) {
    for (long last = -1; shared->switches < wanted; usleep(below(has_both_ends ? 400 : 4000))) {
        // It is a stall too if bytes flow, and the connection is never taken over again.
        if (last != shared->switches) alarm(STALL_SECONDS);
        last = shared->switches;
        if (!is_spliced()) continue;
        shared->switches++;
        require(!setsockopt(connection, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int)), "set an option");
    }
    // A killed holder cannot say that it has gone, so the connection is not taken over again after this.
    while (!is_spliced() && below(2000)) usleep(100);
    pid_t victim = fork();
    if (!victim) pause();
    usleep(below(5000));
    kill(victim, SIGKILL);
    waitpid(victim, NULL, 0);
    usleep(below(20000));
    shared->is_over = true;
}

static int listen_at(struct sockaddr_in *address) {
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, (void *)address, sizeof *address) && !listen(listener, 1), "listen");
    getsockname(listener, (void *)address, &(socklen_t){sizeof *address});
    shared->is_listening = true;
    return listener;
}

int main(int count, char **words) {
    has_both_ends = count == 3;
    int file = count == 7 ? open(words[6], O_RDWR | O_CREAT, 0600) : memfd_create("counts", 0);
    if (ftruncate(file, sizeof *shared)) return 1;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(has_both_ends || count == 7, "run with these arguments");
    state = atoi(words[1]) * 0x9e3779b97f4a7c15u;
    wanted = atoi(words[2]);
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = i < PERIOD ? below(256) : pattern[i - PERIOD];

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr(has_both_ends ? "127.0.0.1" : words[4])}};
    address.sin_port = has_both_ends ? 0 : htons(atoi(words[5]));
    side = !has_both_ends && !strcmp(words[3], "connect");
    int listener = side ? -1 : listen_at(&address);
    pid_t peer = has_both_ends ? fork() : -1;
    side |= !peer;
    state += side;
    alarm(STALL_SECONDS);
    while (!shared->is_listening) usleep(1000);
    connection = side ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
    require(!side || !connect(connection, (void *)&address, sizeof address), "connect");

    pthread_t reader, writer;
    pthread_create(&reader, NULL, read_all, (void *)(uintptr_t)below(1 << 30));
    pthread_create(&writer, NULL, write_all, (void *)(uintptr_t)below(1 << 30));
    force_switches();
    pthread_join(writer, NULL);
    pthread_join(reader, NULL);
    require(shared->received[side] == shared->sent[!side], "get every byte");
    if (side) return 0;
    int status;
    require(!has_both_ends || (waitpid(peer, &status, 0) == peer && !status), "rely on its peer");
    printf("%ld %ld\n", shared->switches, shared->sent[0] + shared->sent[1]);
}
