// Handlers, jumps, cancellations and stops that come while a thread is in the middle of a socket call.
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <stddef.h>
#include <sys/prctl.h>

static volatile sig_atomic_t caught, may_jump;
static sigjmp_buf escape;

static void handle(int number, void *handler, int flags) {
    SAME(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL), 0);
}

static timer_t repeat(int number, long microseconds) {
    timer_t timer;
    SAME(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = number}, &timer), 0);
    struct timespec gap = {0, 1000 * microseconds};
    timer_settime(timer, 0, &(struct itimerspec){gap, gap}, NULL);
    return timer;
}

static void write_a_byte(void) {
    put(far, "h"), caught++;
}

static void jump_out(int number) {
    if (may_jump) may_jump = 0, siglongjmp(escape, number);
}

// It kills for every way of sending a signal, or of asking who to send it to.
static void forbid_sending_signals(void) {
#define KILL(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  KILL(SYS_rt_tgsigqueueinfo), KILL(SYS_tgkill), KILL(SYS_gettid),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    SAME(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules}), 0);
}

CASE(a_handler_uses_a_socket_under_a_filter) {
    int set = epoll_of(far);
    handle(SIGALRM, write_a_byte, 0);
    forbid_sending_signals();
    repeat(SIGALRM, 5000);
    for (enum wait way = 0; way < WAITS; way++) FAILS(wait_by(way, set), EINTR);
    expect(near, "hhhhhh");
}

CASE(a_jump_under_a_filter_leaves_no_lock_held) {
    static char bytes[30000];
    handle(SIGALRM, jump_out, 0);
    forbid_sending_signals();
    timer_t timer = repeat(SIGALRM, 300);
    for (volatile int turn = 0; turn < 300; turn++)
        if (!sigsetjmp(escape, 1))
            for (may_jump = 1;;) send(near, bytes, sizeof bytes, MSG_DONTWAIT), recv(far, bytes, sizeof bytes, 0);
    timer_delete(timer);
    put(far, "x"), expect(near, "x");
}

CASE(a_sent_signal_interrupts_though_a_fault_could_have_raised_it) {
    int set = epoll_of(far), numbers[] = {SIGABRT, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
    for (int i = 0; i < 7; i++) {
        handle(numbers[i], write_a_byte, 0);
        timer_t timer = repeat(numbers[i], 3000);
        for (enum wait way = 0; way < WAITS; way++) FAILS(wait_by(way, set), EINTR);
        timer_delete(timer);
    }
}

static void check_turn(int number, siginfo_t *info) {
    SAME(number, SIGRTMIN);
    SAME(info->si_value.sival_int, caught++);
}

enum { QUEUED = 3000 };

static void *queue_signals(void *target) {
    for (int i = 0; i < QUEUED; i++) {
        if (i % 7 == 0) usleep(i % 300);
        while (pthread_sigqueue((pthread_t)target, SIGRTMIN, (union sigval){.sival_int = i})) usleep(1000);
    }
    while (caught < QUEUED) usleep(1000);
    put(near, "x");
    return NULL;
}

CASE(real_time_signals_keep_their_order) {
    int set = epoll_of(far);
    handle(SIGRTMIN, check_turn, SA_SIGINFO);
    for (enum wait way = 0; way < WAITS; way++) {
        if (way == BY_ACCEPT) continue;
        caught = 0;
        pthread_t sender = spawn(queue_signals, (void *)pthread_self());
        while (wait_by(way, set) < 0) SAME(errno, EINTR);
        join(sender);
        if (way > BY_ACCEPT) expect(far, "x");
    }
}

CASE(a_dozen_signals_at_once_are_each_handled) {
    sigset_t none, before, after;
    sigemptyset(&none), sigemptyset(&before), sigemptyset(&after);
    for (int i = 0; i < 12; i++) handle(SIGRTMIN + i, write_a_byte, 0), sigaddset(&before, SIGRTMIN + i);
    sigprocmask(SIG_SETMASK, &before, NULL);
    for (int i = 0; i < 12; i++) raise(SIGRTMIN + i);
    FAILS(ppoll(&(struct pollfd){far, POLLIN, 0}, 1, NULL, &none), EINTR);
    SAME(caught, 12);
    sigprocmask(SIG_SETMASK, NULL, &after);
    for (int number = 1; number <= SIGRTMAX; number++) SAME(sigismember(&after, number), sigismember(&before, number));
}

static char alternate[1 << 16];

static void check_surroundings(int number, siginfo_t *info, ucontext_t *context) {
    sigset_t mask;
    stack_t stack;
    sigprocmask(SIG_BLOCK, NULL, &mask), sigaltstack(NULL, &stack);
    CHECK(sigismember(&mask, number) && sigismember(&mask, SIGUSR1) && !sigismember(&mask, SIGTERM));
    CHECK((char *)&mask > alternate && (char *)&mask < alternate + sizeof alternate);
    SAME(stack.ss_flags, SS_ONSTACK);
    SAME(info->si_code, SI_TIMER);
    CHECK(!sigismember(&context->uc_sigmask, SIGUSR1));
    sigaddset(&context->uc_sigmask, SIGUSR2);
}

CASE(a_handler_has_its_mask_its_stack_and_its_context) {
    struct sigaction action = {.sa_handler = (void *)check_surroundings, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaddset(&action.sa_mask, SIGUSR1);
    sigaction(SIGALRM, &action, NULL);
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    repeat(SIGALRM, MOMENT);
    FAILS(wait_by(BY_READ, -1), EINTR);
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    CHECK(sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGUSR1) && !sigismember(&mask, SIGALRM));
}

static pid_t first_process;

static void check_process(void) {
    SAME(getpid(), first_process);
}

CASE(a_child_handles_none_of_its_parent_s_signals) {
    first_process = getpid();
    handle(SIGALRM, check_process, SA_RESTART);
    repeat(SIGALRM, 500);
    for (int turn = 0; turn < 50; turn++) {
        pid_t child = fork();
        sigset_t mask;
        sigprocmask(SIG_BLOCK, NULL, &mask);
        CHECK(!sigismember(&mask, SIGALRM));
        if (!child) _exit(0);
        reap(child);
    }
}

// A socket that is bound to an interface is left to the kernel.
static int dial_through_kernel(void) {
    struct sockaddr_in address;
    int client = socket(AF_INET, SOCK_STREAM, 0);
    getsockname(server, (void *)&address, &(socklen_t){sizeof address});
    SAME(setsockopt(client, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2), 0);
    SAME(connect(client, (void *)&address, sizeof address), 0);
    return client;
}

static void *keep_dialling(void *unused) {
    for (int turn = 0; turn < 5000; turn++) close(dial_through_kernel()), usleep(100);
    caught = 1;
    for (;;) dial_through_kernel(), usleep(10000);
    return unused;
}

CASE_THAT_MAY_FALL_BACK(jumping_out_of_accept_leaves_the_listener_usable) {
    handle(SIGALRM, jump_out, 0);
    spawn(keep_dialling, NULL);
    timer_t timer = repeat(SIGALRM, 200);
    while (!caught)
        if (!sigsetjmp(escape, 1)) {
            may_jump = 1;
            int accepted = accept(server, NULL, NULL);
            may_jump = 0;
            close(accepted);
        }
    timer_delete(timer);
    CHECK(accept(server, NULL, NULL) >= 0);
}

CASE_THAT_MAY_FALL_BACK(a_stopped_acceptor_blocks_no_other) {
    pid_t child = fork();
    if (!child)
        for (prctl(PR_SET_PDEATHSIG, SIGKILL);;) close(accept(server, NULL, NULL));
    for (int turn = 0; turn < 100; turn++) {
        for (int i = 0; i < 4; i++) close(dial_through_kernel());
        kill(child, SIGSTOP), waitpid(child, NULL, WUNTRACED);
        close(dial_through_kernel());
        SAME(close(accept(server, NULL, NULL)), 0);
        kill(child, SIGCONT);
    }
}

CASE(a_stopped_process_keeps_no_exclusive_event_from_another) {
    struct epoll_event event = {EPOLLIN | EPOLLEXCLUSIVE, {0}};
    pid_t child = fork();
    int set = epoll_create1(0);
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        epoll_ctl(set, EPOLL_CTL_ADD, server, &event), put(near, "x");
        for (;;) epoll_wait(set, &event, 1, -1);
    }
    expect(far, "x"), await_sleep(child);
    kill(child, SIGSTOP), waitpid(child, NULL, WUNTRACED);
    epoll_ctl(set, EPOLL_CTL_ADD, server, &event);
    dial();
    SAME(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
}

enum { THREADS = 600 };
static pthread_barrier_t barrier;

static void *read_once_cancelled(void *is_early) {
    if (is_early) pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_barrier_wait(&barrier);
    if (is_early) pthread_barrier_wait(&barrier), pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    wait_by(BY_READ, -1);
    return NULL;
}

CASE(hundreds_of_threads_are_cancelled_before_or_during_a_read) {
    static pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS + 1);
    for (long is_early = 0; is_early < 2; is_early++) {
        for (int i = 0; i < THREADS; i++) threads[i] = spawn(read_once_cancelled, (void *)is_early);
        pthread_barrier_wait(&barrier);
        for (int i = 0; i < THREADS; i++) pthread_cancel(threads[i]);
        if (is_early) pthread_barrier_wait(&barrier);
        for (int i = 0; i < THREADS; i++) SAME(join(threads[i]), PTHREAD_CANCELED);
    }
    talk(near, far);
}
