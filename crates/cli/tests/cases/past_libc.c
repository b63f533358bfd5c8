// Calls that the library cannot see: inline system calls, and a ring that is made and entered by them, as liburing's is.
#include "harness.h"

#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { EXCHANGES = 2000 };

static long inline_call(long number, long a, long b, long c, long d) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c,
                     x3 __asm__("x3") = d, x4 __asm__("x4") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
#endif
}

static void close_inline(int fd) {
    SAME(inline_call(SYS_close, fd, 0, 0, 0), 0);
}

static bool is_spliced(int fd) {
    struct stat at_number, socket;
    char path[32];
    sprintf(path, "/proc/self/fd/%d", fd);
    return !stat(path, &at_number) && !fstat(fd, &socket) && at_number.st_ino != socket.st_ino;
}

static bool is_on_kernel(void) {
    return !strcmp(getenv("STACK"), "kernel");
}

static void warm(void) {
    while (!is_on_kernel() && !(is_spliced(near) && is_spliced(far))) talk(near, far);
    for (int i = 0; i < 8; i++) talk(far, near);
}

CASE(a_peer_that_waits_in_any_way_sees_an_inline_close) {
    for (enum wait way = 0; way < WAITS; way++) {
        if (way == BY_ACCEPT) continue;
        int set = epoll_of(far);
        warm(), put(near, "last"), close_inline(near), expect(far, "last");
        CHECK(wait_by(way, set) >= 0);
        expect_end(far), close(far), close(set), open_connection();
    }
}

CASE(a_server_that_closes_inline_and_accepts_again_ends_the_connection) {
    pid_t child = fork();
    if (!child) {
        int client = dial();
        for (char byte; read(client, &byte, 1);) put(client, "!");
        dial(), _exit(0);
    }
    int served = accept(server, NULL, NULL);
    for (int i = 0; i < EXCHANGES; i++) put(served, "?"), expect(served, "!");
    close_inline(served);
    CHECK(accept(server, NULL, NULL) >= 0);
    reap(child);
}

CASE(a_child_that_closes_inline_and_sleeps_ends_its_connections) {
    pid_t child = fork();
    if (!child) {
        int clients[] = {dial(), dial()};
        for (int i = 0; i < 2 * EXCHANGES; i++) expect(clients[i % 2], "?"), put(clients[i % 2], "!");
        close_inline(clients[0]), close_inline(clients[1]), pause();
    }
    int served[] = {accept(server, NULL, NULL), accept(server, NULL, NULL)};
    for (int i = 0; i < 2 * EXCHANGES; i++) put(served[i % 2], "?"), expect(served[i % 2], "!");
    expect_end(served[0]), expect_end(served[1]), kill(child, SIGKILL);
}

CASE(a_file_that_is_opened_inline_after_an_inline_close_is_a_file) {
    warm(), close_inline(near);
    SAME(inline_call(SYS_memfd_create, (long)"file", 0, 0, 0), near);
    SAME(write(near, "for the file", 12), 12);
    SAME(lseek(near, 0, SEEK_END), 12);
    expect_end(far);
}

static struct {
    int fd;
    struct io_uring_params parameters;
    char *queues;
    struct io_uring_sqe *requests;
} ring;

static void make_ring(void) {
    ring.fd = inline_call(SYS_io_uring_setup, 1, (long)&ring.parameters, 0, 0);
    if (ring.fd < 0) puts("skipped: this test needs io_uring"), exit(0);
    ring.queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQ_RING);
    ring.requests = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQES);
}

static atomic_uint *word_at(unsigned offset) {
    return (atomic_uint *)(ring.queues + offset);
}

static void submit(struct io_uring_sqe request) {
    *ring.requests = request;
    ++*word_at(ring.parameters.sq_off.tail);
    SAME(inline_call(SYS_io_uring_enter, ring.fd, 1, 0, 0), 1);
}

static int await_completion(void) {
    SAME(inline_call(SYS_io_uring_enter, ring.fd, 0, 1, IORING_ENTER_GETEVENTS), 0);
    struct io_uring_cqe *completions = (void *)word_at(ring.parameters.cq_off.cqes);
    int result = completions[*word_at(ring.parameters.cq_off.head) % ring.parameters.cq_entries].res;
    ++*word_at(ring.parameters.cq_off.head);
    return result;
}

static void exchange_by_polls(bool is_multishot) {
    struct io_uring_sqe poll = {IORING_OP_POLL_ADD, .poll32_events = POLLIN, .len = is_multishot};
    make_ring(), open_connection();
    poll.fd = far;
    for (int i = 0; i < EXCHANGES; i++) {
        if (!i || !is_multishot) submit(poll);
        put(near, "?");
        SAME(await_completion() & (POLLIN | POLLHUP), POLLIN);
        expect(far, "?"), put(far, "!"), expect(near, "!");
    }
}

CASE_THAT_MAY_FALL_BACK(a_blocking_socket_that_a_ring_polls_before_each_read_misses_nothing) {
    exchange_by_polls(false);
}

CASE_THAT_MAY_FALL_BACK(a_blocking_socket_that_a_ring_polls_throughout_misses_nothing) {
    exchange_by_polls(true);
}

// Looking for rings among so many descriptors takes long, and so is not done at every chance.
CASE_THAT_MAY_FALL_BACK(a_ring_that_is_made_just_after_a_search_among_many_files_misses_nothing) {
    for (int i = 0; i < 400; i++) CHECK(open("/dev/null", O_RDONLY) >= 0);
    for (int i = 0; i < 3; i++) open_connection(), warm();
    exchange_by_polls(true);
}

CASE(a_file_that_a_ring_opens_at_a_number_that_it_has_closed_is_a_file) {
    make_ring(), open_connection(), warm();
    submit((struct io_uring_sqe){IORING_OP_CLOSE, .fd = near});
    SAME(await_completion(), 0);
    submit((struct io_uring_sqe){IORING_OP_OPENAT, .addr = (long)"/dev/null", .open_flags = O_WRONLY});
    SAME(await_completion(), near);
    put(near, "for the file");
    expect_end(far);
}
