/* Fatal signals find every span filled, and the program sees none of what that takes. */
#include "scenario.h"

#include <sys/prctl.h>
#include <threads.h>

static char *watched;

/* A shell starts its background jobs with this signal ignored. */
__attribute__((constructor)) static void heed_sigquit(void) { signal(SIGQUIT, SIG_DFL); }

/* Elides a copy, and prints where a core dump should have it. */
static void prepare(void) {
    assert(!setrlimit(RLIMIT_CORE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
    watched = elided(1);
    assert(dprintf(1, "%zu", (size_t)watched) > 0);
}

static void fault(void) { *(volatile int *)8 = 0; }

static int recurse(volatile char *outer) {
    volatile char frame[512] = {*outer};
    return watched ? recurse(frame) + frame[1] : 0;
}

static void overflow(void) { recurse(""); }
static void do_nothing(int signal) { (void)signal; }
static void raise_again(int signal) { raise(signal); }
static void restore_and_raise(int number) { signal(number, SIG_DFL), raise(number); }

static void handle(int signal, void (*handler)(int), int flags) {
    assert(!sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, 0));
}

static void faulting(void) { prepare(), fault(); }
static void aborting(void) { prepare(), abort(); }
static void overflowing(void) { prepare(), overflow(); }
static void quitting(void) { prepare(), sigqueue(getpid(), SIGQUIT, (union sigval){0}); }
static void aborting_past_a_handler(void) { signal(SIGABRT, do_nothing), aborting(); }
static void aborting_while_ignored(void) { signal(SIGABRT, SIG_IGN), aborting(); }
static void faulting_past_a_one_shot_handler(void) { handle(SIGSEGV, do_nothing, SA_RESETHAND), faulting(); }
static void quitting_from_a_one_shot_handler(void) { sysv_signal(SIGQUIT, raise_again), quitting(); }
static void quitting_from_a_handler(void) { signal(SIGQUIT, restore_and_raise), quitting(); }

static void quitting_in_sigsuspend(void) {
    sigset_t all, none;
    sigfillset(&all), sigemptyset(&none), sigprocmask(SIG_SETMASK, &all, 0);
    quitting(), sigsuspend(&none);
}

static void faulting_past_an_unseen_handler(void) {
    long action[4];
    /* Another signal lends its action, which has libc's way of returning from a handler. */
    handle(SIGURG, do_nothing, SA_RESETHAND);
    assert(!bare(SYS_rt_sigaction, SIGURG, 0, (long)action, 8, 0));
    assert(!bare(SYS_rt_sigaction, SIGSEGV, (long)action, 0, 8, 0));
    faulting();
}

static void *fault_with_signals_blocked(void *unused) {
    sigset_t all;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, 0);
    return fault(), unused;
}

static void fault_in_a_blocking_thread(void) {
    pthread_t thread;
    pthread_create(&thread, 0, fault_with_signals_blocked, 0), pthread_join(thread, 0);
}

/* In these three the kernel runs no handler. */
static void faulting_while_blocked(void) { prepare(), fault_in_a_blocking_thread(); }
static void faulting_while_blocked_after_a_touch(void) { prepare(), assert(holds(watched, SIZE, 1)), fault_in_a_blocking_thread(); }
static void faulting_past_an_unseen_default(void) { prepare(), bare(SYS_rt_sigaction, SIGSEGV, (long)(long[4]){0}, 0, 8, 0), fault(); }

/* The dump is the child's, and the parent dies in the same way without leaving one. */
static void faulting_in_an_unseen_child(void) {
    int status;
    prepare();
    pid_t child = fork_unseen();
    if (!child) fault();
    assert(waitpid(child, &status, 0) == child && WCOREDUMP(status));
    prctl(PR_SET_DUMPABLE, 0), raise(WTERMSIG(status));
}

static pthread_barrier_t prepared;
static void *overflow_when_prepared(void *unused) { return pthread_barrier_wait(&prepared), overflow(), unused; }

static void overflowing_in_an_older_thread(void) {
    pthread_t thread;
    pthread_barrier_init(&prepared, 0, 2), pthread_create(&thread, 0, overflow_when_prepared, 0);
    prepare(), pthread_barrier_wait(&prepared), pthread_join(thread, 0);
}

static int overflow_at_once(void *unused) { return overflow(), !unused; }

static void overflowing_in_a_c11_thread(void) {
    thrd_t thread;
    prepare(), thrd_create(&thread, overflow_at_once, 0), thrd_join(thread, 0);
}

/* Overwrites each anonymous mapping and puts it back, as the crash report of Redis does. */
static void test_memory(int signal) {
    size_t ranges[256][2], count = 0, inode;
    char line[512], access[5], saved[1 << 18];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && count < COUNT(ranges))
        if (sscanf(line, "%zx-%zx %4s %*s %*s %zu", &ranges[count][0], &ranges[count][1], access, &inode) == 4)
            count += !inode && !strcmp(access, "rw-p") && !strstr(line, "[stack]");
    /* The first call of each is bound while the loader's own memory is whole. */
    memset(saved, 0, sizeof saved), memcpy(saved, line, sizeof line);
    while (count--)
        for (size_t at = ranges[count][0], end = ranges[count][1]; at < end; at += sizeof saved) {
            size_t size = end - at < sizeof saved ? end - at : sizeof saved;
            memcpy(saved, (char *)at, size), memset((char *)at, 0xaa, size), memcpy((char *)at, saved, size);
        }
    assert(signal == SIGSEGV && entries_in("/proc/self/task") == 1 && holds(watched, SIZE, 1));
    exit(0);
}

static void testing_memory_after_a_crash(void) { signal(SIGSEGV, test_memory), watched = elided(1), fault(); }

static void keeping_the_thread_s_record_apart(void) {
    size_t start = 0, end = 0, record = pthread_self();
    signal(SIGSEGV, test_memory), elided(1);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (end <= record) assert(fscanf(maps, "%zx-%zx%*[^\n]", &start, &end) == 2);
    assert(end - start <= 2 * (size_t)getpagesize());
}

static char *guarded;
static sigjmp_buf recovery;
static void jump_back(int signal) { siglongjmp(recovery, signal); }

static void unprotect(int signal, siginfo_t *info, void *context) {
    assert(signal == SIGSEGV && info->si_addr == guarded && info->si_code == SEGV_ACCERR && context);
    assert(!mprotect(guarded, PAGE, PROT_READ | PROT_WRITE));
}

static void handling_faults_routinely(void) {
    guarded = map(PAGE);
    assert(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = unprotect, .sa_flags = SA_SIGINFO}, 0));
    for (int round = 0; round < 200; round++) {
        if (round == 100) signal(SIGSEGV, jump_back);
        char *buffer = elide_into(map(SIZE / 16), SIZE / 16, round);
        assert(!mprotect(guarded, PAGE, PROT_NONE));
        errno = EDOM;
        if (!sigsetjmp(recovery, 1)) *(volatile char *)guarded = 1;
        assert(errno == EDOM && holds(buffer, SIZE / 16, round));
    }
}

static void *check_stacks(void *unused) {
    stack_t seen, own = {.ss_sp = map(SIZE), .ss_size = SIZE};
    assert(!sigaltstack(&own, &seen) && seen.ss_flags == SS_DISABLE && !seen.ss_sp);
    assert(!sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, &seen) && seen.ss_sp == own.ss_sp);
    assert(!sigaltstack(0, &seen) && seen.ss_flags == SS_DISABLE && !munmap(own.ss_sp, SIZE));
    pthread_exit(unused);
}

static void reading_dispositions(void) {
    struct sigaction seen;
    long action[4];
    signal(SIGBUS, do_nothing), elided(2);
    assert(!sigaction(SIGSEGV, 0, &seen) && seen.sa_handler == SIG_DFL && !seen.sa_flags);
    assert(!sigaction(SIGBUS, 0, &seen) && seen.sa_handler == do_nothing && !(seen.sa_flags & SA_SIGINFO));
    assert(!syscall(SYS_rt_sigaction, SIGBUS, 0, action, 8) && action[0] == (long)do_nothing);
    assert(!syscall(SYS_rt_sigaction, SIGILL, 0, action, 8) && action[0] == (long)SIG_DFL);
    assert(signal(SIGBUS, raise_again) == do_nothing && signal(SIGBUS, SIG_DFL) == raise_again);
    assert(signal(SIGQUIT, SIG_IGN) == SIG_DFL && !raise(SIGQUIT) && signal(SIGQUIT, SIG_DFL) == SIG_IGN);
    assert(signal(SIGKILL, do_nothing) == SIG_ERR && sigaction(99, 0, &seen) && sigaction(-1, 0, &seen));

    size_t before = 0;
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        void *result;
        assert(!pthread_create(&thread, 0, check_stacks, &before) && !pthread_join(thread, &result) && result == &before);
        if (!round) before = mapped_bytes();
    }
    assert(mapped_bytes() < before + SIZE);
}

static void being_the_first_process(void) {
    assert(!unshare(CLONE_NEWPID));
    pid_t child = fork();
    if (!child) {
        char *buffer = elided(3);
        raise(SIGQUIT), raise(SIGSEGV), raise(SIGABRT);
        _exit(!is_absent(buffer + SIZE / 2));
    }
    assert(succeeds(child));
}

MAIN(SCENARIO(faulting), SCENARIO(aborting), SCENARIO(overflowing), SCENARIO(quitting), SCENARIO(aborting_past_a_handler),
     SCENARIO(aborting_while_ignored), SCENARIO(faulting_past_a_one_shot_handler), SCENARIO(quitting_from_a_handler),
     SCENARIO(quitting_from_a_one_shot_handler), SCENARIO(quitting_in_sigsuspend), SCENARIO(faulting_past_an_unseen_handler),
     SCENARIO(overflowing_in_an_older_thread), SCENARIO(overflowing_in_a_c11_thread), SCENARIO(testing_memory_after_a_crash),
     SCENARIO(keeping_the_thread_s_record_apart),
     SCENARIO(handling_faults_routinely), SCENARIO(reading_dispositions), SCENARIO(being_the_first_process),
     SCENARIO(faulting_while_blocked), SCENARIO(faulting_while_blocked_after_a_touch),
     SCENARIO(faulting_past_an_unseen_default), SCENARIO(faulting_in_an_unseen_child))
