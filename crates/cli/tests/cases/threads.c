// Cancellation, and threads that race with each other and with fork.
#include "harness.h"

static int set;
static atomic_int cleanups;
static atomic_bool done;

static void clean_up(void *unused) {
    (void)unused;
    cleanups++;
}

static void *wait_for_ever(void *way) {
    pthread_cleanup_push(clean_up, NULL);
    wait_by((long)way, set);
    pthread_cleanup_pop(0);
    return NULL;
}

static int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

CASE(every_wait_can_be_cancelled_early_or_late) {
    set = epoll_of(far);
    for (long turn = 0; turn < 3 * WAITS; turn++) {
        pthread_t thread = spawn(wait_for_ever, (void *)(turn % WAITS));
        if (turn >= 2 * WAITS) await_sleep(getpid());
        else if (turn >= WAITS) usleep(20);
        pthread_cancel(thread);
        SAME(join(thread), PTHREAD_CANCELED);
        SAME(cleanups, turn + 1);
        talk(near, far);
    }
    close(far);
    expect_end(near);
    open_connection();
    talk(near, far);
}

static void *write_for_ever(void *unused) {
    static char bytes[1 << 20];
    while (write(near, bytes, sizeof bytes) > 0) continue;
    return unused;
}

CASE(a_blocked_write_can_be_cancelled) {
    static char bytes[1 << 20];
    pthread_t thread = spawn(write_for_ever, NULL);
    await_sleep(getpid());
    pthread_cancel(thread);
    SAME(join(thread), PTHREAD_CANCELED);
    close(near);
    while (read(far, bytes, sizeof bytes) > 0) continue;
    expect_end(far);
}

static void *read_uncancellably(void *unused) {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    expect(far, "x");
    done = true;
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    expect(far, "y");
    return unused;
}

CASE(a_pending_cancellation_acts_before_a_read_takes_anything) {
    pthread_t thread = spawn(read_uncancellably, NULL);
    await_sleep(getpid());
    pthread_cancel(thread);
    await_sleep(getpid());
    put(near, "xy");
    SAME(join(thread), PTHREAD_CANCELED);
    CHECK(done);
    expect(far, "y");
}

static void *poll_briefly(void *unused) {
    SAME(poll(&(struct pollfd){far, POLLIN, 0}, 1, 1), 0);
    return unused;
}

CASE(threads_that_come_and_go_leave_nothing_behind) {
    join(spawn(poll_briefly, NULL));
    int before = count_descriptors();
    for (int i = 0; i < 200; i++) join(spawn(poll_briefly, NULL));
    SAME(count_descriptors(), before);
}

static void *echo_once(void *fd) {
    expect((long)fd, "ping");
    put((long)fd, "pong");
    expect_end((long)fd);
    close((long)fd);
    return NULL;
}

static void *accept_for_ever(void *unused) {
    for (long fd; (fd = accept(server, NULL, NULL)) >= 0;) pthread_detach(spawn(echo_once, (void *)fd));
    CHECK(!"accept failed");
    return unused;
}

static void call_once(void) {
    int fd = dial();
    put(fd, "ping");
    expect(fd, "pong");
    close(fd);
}

static void *call_often(void *unused) {
    for (int i = 0; i < 200; i++) call_once();
    return unused;
}

CASE(threads_connect_accept_and_close_at_once) {
    pthread_t callers[4];
    for (int i = 0; i < 4; i++) spawn(accept_for_ever, NULL), callers[i] = spawn(call_often, NULL);
    for (int i = 0; i < 4; i++) join(callers[i]);
}

static void *churn(void *unused) {
    while (!done) {
        int own = epoll_of(far);
        call_once();
        epoll_wait(own, &(struct epoll_event){0}, 1, 0);
        close(own);
    }
    return unused;
}

// A socket that is unconnected at the moment of a fork is left to the kernel.
CASE_THAT_MAY_FALL_BACK(fork_amid_busy_threads_gives_a_working_child) {
    spawn(accept_for_ever, NULL);
    pthread_t busy[] = {spawn(churn, NULL), spawn(churn, NULL)};
    for (int i = 0; i < 100; i++) {
        pid_t child = fork();
        if (!child) talk(near, far), call_once(), _exit(0);
        reap(child);
    }
    done = true;
    join(busy[0]), join(busy[1]);
}

CASE(a_child_s_close_counts_though_a_parent_s_thread_was_reading) {
    pthread_t reader = spawn(wait_for_ever, (void *)BY_READ);
    await_sleep(getpid());
    pid_t child = fork();
    if (!child) close(far), expect_end(near), _exit(0);
    put(near, "x");
    join(reader);
    close(far);
    reap(child);
}

static void *connect_to_server(void *socket) {
    struct sockaddr_storage address;
    socklen_t len = sizeof address;
    SAME(getsockname(server, (struct sockaddr *)&address, &len), 0);
    SAME(connect((int)(long)socket, (struct sockaddr *)&address, len), 0);
    return NULL;
}

CASE(a_socket_is_connected_for_all_threads_once_its_peer_is_accepted) {
    for (int round = 0; round < 300; round++) {
        long client = socket(AF_INET, SOCK_STREAM, 0);
        pthread_t thread = spawn(connect_to_server, (void *)client);
        close(accept(server, NULL, NULL));
        expect_end(client);
        join(thread), close(client);
    }
}

CASE(a_read_goes_on_after_another_thread_closes_its_descriptor) {
    pthread_t reader = spawn(wait_for_ever, (void *)BY_READ);
    await_sleep(getpid());
    close(far);
    put(near, "x");
    join(reader);
    close(dup(near));
    CHECK(read(near, &(char){0}, 1) <= 0);
}

static void *use_files(void *unused) {
    while (!done) {
        int fd = open("/dev/zero", O_RDONLY);
        char byte = 1;
        SAME(read(fd, &byte, 1), 1);
        SAME(byte, 0);
        SAME(close(fd), 0);
    }
    return unused;
}

CASE(files_and_sockets_trade_numbers_without_confusion) {
    pthread_t other = spawn(use_files, NULL);
    for (int i = 0; i < 1500; i++) {
        talk(near, far);
        close(near), close(far);
        open_connection();
    }
    done = true;
    join(other);
}

static void *echo_bytes(void *unused) {
    for (char byte; read(far, &byte, 1) == 1;) SAME(write(far, &byte, 1), 1);
    return unused;
}

// The pauses sweep across the moment at which a waiter stops spinning.
CASE(no_wake_up_is_lost_between_spinning_and_sleeping) {
    int own = epoll_of(near);
    spawn(echo_bytes, NULL);
    for (int turn = 0; turn < 3000; turn++) {
        for (volatile int spin = 0; spin < turn % 300 * 500; spin++) continue;
        put(near, "x");
        if (turn % 3 == 1) await_readable(near);
        if (turn % 3 == 2) SAME(epoll_wait(own, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
        expect(near, "x");
    }
}

static void *talk_anew(void *unused) {
    open_connection();
    SAME(epoll_wait(epoll_of(far), &(struct epoll_event){0}, 1, 1), 0);
    poll_briefly(NULL);
    talk(near, far);
    return unused;
}

CASE(the_smallest_stack_is_enough) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    SAME(pthread_create(&thread, &attributes, talk_anew, NULL), 0);
    join(thread);
}

static void say_goodbye(void *unused) {
    poll_briefly(unused);
    put(near, "bye");
}

static void *leave_a_destructor(void *unused) {
    pthread_key_t key;
    poll_briefly(NULL);
    pthread_key_create(&key, say_goodbye);
    pthread_setspecific(key, &set);
    return unused;
}

CASE(a_thread_s_destructor_can_use_sockets) {
    join(spawn(leave_a_destructor, NULL));
    expect(far, "bye");
}
