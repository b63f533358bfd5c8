// Signals that arrive during socket calls.
#include "harness.h"

#include <setjmp.h>
#include <sys/signalfd.h>

static volatile sig_atomic_t caught;
static sigjmp_buf escape;

static void count(int number) {
    (void)number;
    caught++;
}

static void handle(int number, void (*handler)(int), int flags) {
    SAME(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL), 0);
}

static void alarm_after(long microseconds, long interval) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, interval}, {0, microseconds}}, NULL);
}

static sigset_t only(int number) {
    sigset_t set;
    sigemptyset(&set);
    if (number) sigaddset(&set, number);
    return set;
}

static void block(int number) {
    sigset_t set = only(number);
    sigprocmask(SIG_BLOCK, &set, NULL);
}

static bool is_blocked(int number) {
    sigset_t set;
    sigprocmask(SIG_BLOCK, NULL, &set);
    return sigismember(&set, number);
}

static void *write_later(void *unused) {
    await_sleep(getpid()), usleep(MOMENT);
    put(near, "x");
    return unused;
}

static void *dial_later(void *unused) {
    await_sleep(getpid()), usleep(MOMENT);
    dial();
    return unused;
}

CASE(a_handler_interrupts_every_wait) {
    int set = epoll_of(far);
    handle(SIGALRM, count, 0);
    alarm_after(5000, 5000);
    for (enum wait way = 0; way < WAITS; way++) FAILS(wait_by(way, set), EINTR);
}

CASE(restart_resumes_reads_and_accepts_but_no_other_wait) {
    int set = epoll_of(far);
    handle(SIGALRM, count, SA_RESTART);
    alarm_after(5000, 5000);
    for (enum wait way = 0; way < BY_POLL; way++) {
        spawn(way == BY_ACCEPT ? dial_later : write_later, NULL);
        CHECK(wait_by(way, set) > 0);
    }
    for (enum wait way = BY_POLL; way < WAITS; way++) FAILS(wait_by(way, set), EINTR);
}

CASE(a_call_with_a_timeout_is_never_restarted) {
    setsockopt(far, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){60, 0}, sizeof(struct timeval));
    handle(SIGALRM, count, SA_RESTART);
    alarm_after(5000, 5000);
    FAILS(wait_by(BY_READ, -1), EINTR);
}

CASE(signal_and_siginterrupt_choose_whether_to_restart) {
    signal(SIGALRM, count);
    alarm_after(5000, 5000);
    spawn(write_later, NULL);
    SAME(wait_by(BY_READ, -1), 1);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    siginterrupt(SIGALRM, 1);
    FAILS(wait_by(BY_READ, -1), EINTR);
}

// One signal that comes before the call is rightly missed, so a second one follows much later. Only a
// signal that is lost inside the call, as it spins, makes the second one needed time after time.
CASE(a_signal_early_in_a_wait_is_not_lost) {
    int set = epoll_of(far);
    handle(SIGALRM, count, 0);
    for (enum wait way = 0; way < WAITS; way++) {
        int missed = 0;
        for (int turn = 0; turn < 40; turn++) {
            talk(near, far);
            caught = 0;
            alarm_after(20 + 3 * turn, 20000);
            bool early = caught;
            FAILS(wait_by(way, set), EINTR);
            alarm_after(0, 0);
            missed += !early && caught > 1;
        }
        CHECK(missed < 10);
    }
}

CASE(an_interrupted_transfer_gives_its_count) {
    static char bytes[64 << 20];
    handle(SIGALRM, count, SA_RESTART);
    put(near, "abc");
    await_readable(far);
    alarm_after(MOMENT, MOMENT);
    SAME(recv(far, bytes, 9, MSG_WAITALL), 3);
    long sent = write(near, bytes, sizeof bytes);
    CHECK(sent > 0 && sent < (long)sizeof bytes);
    alarm_after(0, 0);
    close(near);
    SAME(recv(far, bytes, sizeof bytes, MSG_WAITALL), sent);
}

CASE(ignored_and_blocked_signals_interrupt_nothing) {
    signal(SIGALRM, SIG_IGN);
    alarm_after(2000, 2000);
    spawn(write_later, NULL);
    SAME(wait_by(BY_READ, -1), 1);
    block(SIGALRM);
    handle(SIGALRM, count, 0);
    spawn(write_later, NULL);
    SAME(wait_by(BY_POLL, -1), 1);
    SAME(caught, 0);
}

CASE(stopping_and_continuing_resumes_reads_and_polls) {
    for (enum wait way = 0; way < BY_EPOLL; way++) {
        pid_t child = fork();
        if (!child) _exit(wait_by(way, -1) < 1);
        await_sleep(child);
        kill(child, SIGSTOP);
        waitpid(child, NULL, WUNTRACED);
        kill(child, SIGCONT);
        await_sleep(child);
        if (way == BY_ACCEPT) dial();
        else put(near, "x");
        reap(child);
        if (way >= BY_POLL) expect(far, "x");
    }
}

static void note_sender(int number, siginfo_t *info, void *context) {
    caught = number == SIGUSR1 && context && info->si_pid == getpid() ? info->si_value.sival_int : -1;
}

CASE(sigaction_gives_back_what_it_was_given) {
    struct sigaction given = {.sa_sigaction = note_sender, .sa_mask = only(SIGUSR2), .sa_flags = SA_SIGINFO},
                     found;
    sigaction(SIGUSR1, &given, NULL);
    sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = 42});
    SAME(caught, 42);
    sigaction(SIGUSR1, NULL, &found);
    SAME(found.sa_sigaction, note_sender);
    SAME(found.sa_flags & (SA_SIGINFO | SA_RESTART | SA_RESETHAND | SA_NODEFER), SA_SIGINFO);
    CHECK(sigismember(&found.sa_mask, SIGUSR2));
    SAME(signal(SIGUSR1, count), note_sender);
    sigaction(SIGUSR1, NULL, &found);
    SAME(found.sa_flags & (SA_SIGINFO | SA_RESTART), SA_RESTART);
    SAME(signal(SIGUSR1, SIG_DFL), count);
    FAILS(sigaction(SIGKILL, &given, NULL), EINVAL);
    FAILS(sigaction(1000, &given, NULL), EINVAL);
}

CASE(a_one_shot_handler_runs_once_even_in_the_middle_of_a_call) {
    for (int turn = 0; turn < 500; turn++) {
        caught = 0;
        handle(SIGALRM, count, SA_RESETHAND | SA_RESTART | (turn % 2 ? SA_NODEFER : 0));
        alarm_after(10 + turn % 50, 0);
        while (!caught) talk(near, far);
        SAME(signal(SIGALRM, SIG_DFL), SIG_DFL);
    }
}

static void write_a_byte(int number) {
    (void)number;
    if (write(near, "h", 1) == 1) caught++;
}

CASE(a_handler_s_write_wakes_the_read_that_it_interrupted) {
    handle(SIGALRM, write_a_byte, SA_RESTART);
    alarm_after(MOMENT, 0);
    expect(far, "h");
}

CASE(a_handler_writes_to_the_socket_that_its_thread_is_writing_to) {
    long ours = 0, found[256] = {0};
    unsigned char bytes[4096];
    handle(SIGALRM, write_a_byte, SA_RESTART);
    setsockopt(near, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    alarm_after(100, 100);
    for (bool last = false; !last;) {
        if ((last = caught >= 1500)) alarm_after(0, 0), shutdown(near, SHUT_WR);
        else put(near, "tttttttt"), ours += 8;
        for (long length; (length = recv(far, bytes, sizeof bytes, last ? 0 : MSG_DONTWAIT)) > 0;)
            while (length--) found[bytes[length]]++;
    }
    SAME(found['t'], ours);
    SAME(found['h'], caught);
}

static void close_near(int number) {
    (void)number;
    close(near);
}

CASE(a_handler_closes_a_socket) {
    handle(SIGALRM, close_near, SA_RESTART);
    alarm_after(MOMENT, 0);
    expect_end(far);
}

static void jump_out(int number) {
    siglongjmp(escape, number);
}

CASE(jumping_out_of_a_wait_leaves_the_socket_usable_and_closable) {
    static int set;
    set = epoll_of(far);
    handle(SIGALRM, jump_out, 0);
    for (volatile int turn = 0; turn < 20 * WAITS; turn++) {
        if (!sigsetjmp(escape, 1)) {
            alarm_after(20 + 30 * turn, 0);
            wait_by(turn % WAITS, set);
            CHECK(!"the wait returned");
        }
        talk(near, far);
    }
    spawn(write_later, NULL);
    SAME(wait_by(BY_EPOLL, set), 1);
    expect(far, "x");
    close(far);
    expect_end(near);
}

CASE(jumping_out_of_a_transfer_leaves_no_lock_held) {
    static char bytes[30000];
    handle(SIGALRM, jump_out, 0);
    for (volatile int turn = 0; turn < 300; turn++) {
        if (sigsetjmp(escape, 1)) continue;
        alarm_after(10 + turn, 0);
        for (;;) send(near, bytes, sizeof bytes, MSG_DONTWAIT), recv(far, bytes, sizeof bytes, MSG_DONTWAIT);
    }
    close(near);
    while (read(far, bytes, sizeof bytes) > 0) continue;
    expect_end(far);
}

enum { MASKED_WAITS = 4 };

static long masked_wait(int way, int set, sigset_t mask) {
    struct epoll_event event;
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(far, &readable);
    switch (way) {
    case 0: return ppoll(&(struct pollfd){far, POLLIN, 0}, 1, NULL, &mask);
    case 1: return pselect(far + 1, &readable, NULL, NULL, NULL, &mask);
    case 2: return epoll_pwait(set, &event, 1, -1, &mask);
    default: return epoll_pwait2(set, &event, 1, NULL, &mask);
    }
}

CASE(a_mask_lets_in_a_signal_that_is_pending_or_comes_later) {
    int set = epoll_of(far);
    handle(SIGALRM, count, SA_RESTART);
    block(SIGALRM);
    for (int turn = 0; turn < 2 * MASKED_WAITS; turn++) {
        if (turn % 2) raise(SIGALRM);
        else alarm_after(5000, 0);
        FAILS(masked_wait(turn / 2, set, only(0)), EINTR);
        SAME(caught, turn + 1);
        CHECK(is_blocked(SIGALRM));
    }
}

CASE(a_mask_keeps_a_signal_from_interrupting) {
    int set = epoll_of(far);
    handle(SIGALRM, count, 0);
    for (int way = 0; way < MASKED_WAITS; way++) {
        spawn(write_later, NULL);
        alarm_after(MOMENT, 0);
        SAME(masked_wait(way, set, only(SIGALRM)), 1);
        CHECK(!is_blocked(SIGALRM));
        while (caught == way) usleep(1000);
        expect(far, "x");
    }
}

CASE(a_signalfd_shares_a_set_with_a_socket) {
    sigset_t mask = only(SIGALRM);
    block(SIGALRM);
    int set = epoll_of(far), signals = signalfd(-1, &mask, 0);
    struct epoll_event event = {EPOLLIN, {.fd = signals}};
    epoll_ctl(set, EPOLL_CTL_ADD, signals, &event);
    alarm_after(MOMENT, 0);
    SAME(epoll_wait(set, &event, 1, -1), 1);
    SAME(event.data.fd, signals);
}

CASE(sigpipe_kills_by_default) {
    shutdown(near, SHUT_WR);
    pid_t child = fork();
    if (!child) signal(SIGPIPE, SIG_DFL), _exit(write(near, "x", 1));
    int status;
    waitpid(child, &status, 0);
    SAME(status, SIGPIPE);
}

static void fork_and_write(int number) {
    (void)number;
    pid_t child = fork();
    if (!child) put(near, "c"), _exit(0);
    reap(child);
}

CASE(a_handler_forks_during_a_read) {
    handle(SIGALRM, fork_and_write, SA_RESTART);
    alarm_after(MOMENT, 0);
    expect(far, "c");
}
