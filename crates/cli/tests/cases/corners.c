// Rare moments: races with close, descriptors replaced unseen, and the edges of limits and masks.
#include "harness.h"

#include <pty.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void expect_silence(int fd) {
    usleep(MOMENT);
    FAILS(recv(fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
}

static void *read_a_while_and_leave(void *unused) {
    static char bytes[1 << 20];
    for (long total = 0; total < 8 << 20;) total += read(far, bytes, sizeof bytes);
    while (recv(far, bytes, sizeof bytes, MSG_DONTWAIT) > 0 && rand() % 8) {}
    close(far);
    return unused;
}

CASE(a_reader_that_leaves_during_a_long_write_ends_it) {
    enum { LONG = 256 << 20 };
    char *zeros = mmap(NULL, LONG, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 0; round < 20; round++, close(near), open_connection()) {
        pthread_t reader = spawn(read_a_while_and_leave, NULL);
        while (send(near, zeros, LONG, MSG_NOSIGNAL) > 0) {}
        CHECK(errno == EPIPE || errno == ECONNRESET);
        join(reader);
    }
}

static void put_from_a_child(void) {
    pid_t child = fork();
    if (!child) put(near, "child"), _exit(0);
    reap(child), expect(far, "child");
}

CASE(a_fork_after_a_vfork_is_a_fork) {
    pid_t child = vfork();
    if (!child) _exit(0);
    reap(child), put_from_a_child();
}

CASE(a_fork_with_no_descriptor_to_spare_keeps_its_connections) {
    SAME(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}), 0);
    while (dup(0) >= 0) {}
    put_from_a_child();
}

static void close_near(void) {
    close(near);
}

// Runs before any library's constructor, as a linked library's runs before a preloaded one's.
static void register_early(int count, char **words) {
    if (count == 2 && strstr(words[1], "early_fork_handler")) pthread_atfork(NULL, NULL, close_near);
}
__attribute__((section(".preinit_array"), used)) static typeof(register_early) *early = register_early;

CASE(an_early_fork_handler_can_close_a_socket) {
    pid_t child = fork();
    if (!child) SAME(inotify_init(), near), FAILS(write(near, "x", 1), EBADF), _exit(0);
    reap(child), expect_silence(far), talk(near, far);
}

CASE(a_terminal_takes_the_place_of_a_socket_as_standard_output) {
    int master, output = dup(1);
    dup2(near, 1);
    pid_t child = forkpty(&master, NULL, NULL, NULL);
    if (!child) put(1, "for the terminal"), _exit(0);
    dup2(output, 1), reap(child), expect_silence(far);
}

static void close_without_libc(long fd) {
#ifdef __x86_64__
    long number = SYS_close;
    __asm__ volatile("syscall" : "+a"(number) : "D"(fd) : "rcx", "r11", "memory");
#else
    register long x8 __asm__("x8") = SYS_close, x0 __asm__("x0") = fd;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8) : "memory");
#endif
}

CASE(a_file_that_follows_an_unseen_close_is_a_file) {
    close_without_libc(near);
    SAME(open("/dev/null", O_WRONLY), near);
    put(near, "for the file");
    expect_end(far);
}

static void ignore(int signal) {
    (void)signal;
}

CASE(two_signals_let_in_together_are_both_blocked_again) {
    sigset_t none, blocked;
    sigemptyset(&none), sigemptyset(&blocked), sigaddset(&blocked, SIGHUP), sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGHUP, ignore), signal(SIGCHLD, ignore), raise(SIGHUP), raise(SIGCHLD);
    FAILS(ppoll(&(struct pollfd){far, POLLIN, 0}, 1, NULL, &none), EINTR);
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGHUP) && sigismember(&blocked, SIGCHLD));
}

static void *wait_cancellable_anywhere(void *way) {
    int set = epoll_of(far);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    return (void *)wait_by((long)way, set);
}

CASE(asynchronous_cancellation_ends_every_wait) {
    for (long way = 0; way < WAITS; way++) {
        pthread_t thread = spawn(wait_cancellable_anywhere, (void *)way);
        await_sleep(getpid()), pthread_cancel(thread);
        SAME(join(thread), PTHREAD_CANCELED);
    }
    talk(near, far);
}

CASE(select_may_be_given_the_descriptor_limit) {
    struct {
        fd_set set;
        char beyond[4096];
    } sets;
    int ends[2];
    SAME(pipe(ends), 0);
    for (int with_socket = 0; with_socket < 2; with_socket++) {
        memset(&sets, 0xff, sizeof sets);
        FD_ZERO(&sets.set);
        FD_SET(ends[1], &sets.set);
        if (with_socket) FD_SET(near, &sets.set);
        SAME(select(getdtablesize(), NULL, &sets.set, NULL, NULL), 1 + with_socket);
        SAME(sets.beyond[0], (char)0xff);
    }
}

CASE(each_set_sees_at_once_a_pipe_that_this_thread_wrote) {
    int ends[2], sets[] = {epoll_of(far), epoll_of(far)};
    struct epoll_event events[4];
    SAME(pipe(ends), 0);
    put(near, "ready"), await_readable(far);
    for (int i = 0; i < 2; i++) epoll_ctl(sets[i], EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN});
    for (int i = 0; i < 2; i++) SAME(epoll_wait(sets[i], events, 4, 0), 1);
    put(ends[1], "x");
    for (int i = 0; i < 2; i++) SAME(epoll_wait(sets[i], events, 4, 0), 2);
}
