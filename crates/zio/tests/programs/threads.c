/* Threads that come in thousands, end in every way, or are jumped out of a blocked call. */
#include "scenario.h"

#include <semaphore.h>
#include <sys/time.h>
#include <ucontext.h>

static sigjmp_buf timeout;

/* A thread that two signals in a row find with the same registers is blocked. A slow machine takes long to get there. */
static void jump_if_blocked(int signal, siginfo_t *info, void *context) {
    static char last[128];
    void *registers = &((ucontext_t *)context)->uc_mcontext;
    int is_blocked = !memcmp(last, registers, sizeof last);
    memcpy(last, registers, sizeof last);
    if (!is_blocked) return;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0);
    /* This discards a signal that has come meanwhile. */
    sigaction(signal, &(struct sigaction){.sa_handler = SIG_IGN}, 0);
    memset(last, 0, sizeof last), siglongjmp(timeout, signal);
}

/* Repeats a read or a write until it has blocked, and a handler has jumped out of it. */
static void time_out(int fd, char *buffer, int is_read) {
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = jump_if_blocked, .sa_flags = SA_SIGINFO | SA_RESTART}, 0);
    if (sigsetjmp(timeout, 1)) return;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, 0);
    for (;;) assert((is_read ? read(fd, buffer, SIZE) : write(fd, buffer, SIZE)) > 0);
}

/* As a program with timeouts does, it makes its next call from the place that it jumped out of. */
static void jump_out_of(int is_read) {
    int ends[2], file = file_of(SIZE, 0);
    char *buffer = map(SIZE);
    size_t before = 0;
    assert(!pipe(ends));
    for (int round = 0; round < 20; round++) {
        elide_into(buffer, SIZE, round);
        time_out(ends[!is_read], buffer, is_read);
        assert(is_absent(buffer + SIZE / 2));
        assert(holds(buffer, SIZE, round));
        assert(lseek(file, 0, SEEK_SET) == 0 && (is_read ? read(file, buffer, SIZE) : write(file, buffer, SIZE)) == SIZE);
        if (round == 2) before = mapped_bytes();
    }
    assert(mapped_bytes() < before + 8 * SIZE);
}

static void jumping_out_of_reads(void) { jump_out_of(1); }
static void jumping_out_of_writes(void) { jump_out_of(0); }

static void mask_alarm(int how) {
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), pthread_sigmask(how, &alarm, 0);
}

static void *jump_and_end(void *buffer) {
    int ends[2];
    assert(!pipe(ends));
    mask_alarm(SIG_UNBLOCK), time_out(ends[0], elide_into(buffer, SIZE, 1), 1);
    return close(ends[0]), close(ends[1]), buffer;
}

static void jumping_in_many_threads(void) {
    char *buffer = map(SIZE);
    size_t before = 0;
    mask_alarm(SIG_BLOCK);
    for (int round = 0; round < 30; round++) {
        pthread_t thread;
        assert(!pthread_create(&thread, 0, jump_and_end, buffer) && !pthread_join(thread, 0));
        if (round == 2) before = mapped_bytes();
    }
    assert(mapped_bytes() < before + 8 * SIZE);
}

static ucontext_t scheduler, reader;
static int wire[2];
static char *awaited;

static void preempt(int signal) { assert(signal == SIGALRM && !swapcontext(&reader, &scheduler)); }

static void read_until_preempted(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 50000}}, 0);
    assert(read(wire[0], awaited, SIZE) == 1000);
}

/* The read goes on after other calls have been made, so its original must not have been given to them. */
static void leaving_a_read_and_coming_back(void) {
    char *reply = input(1000, 3), *others[4];
    awaited = elided(2);
    assert(!pipe(wire) && signal(SIGALRM, preempt) != SIG_ERR && !getcontext(&reader));
    reader.uc_stack = (stack_t){.ss_sp = map(SIZE), .ss_size = SIZE}, reader.uc_link = &scheduler;
    makecontext(&reader, read_until_preempted, 0), swapcontext(&scheduler, &reader);
    assert(writes_as(elided(4), SIZE, 4));
    for (size_t i = 0; i < COUNT(others); i++) others[i] = elided(5);
    assert(write(wire[1], reply, 1000) == 1000 && !swapcontext(&scheduler, &reader) && holds(awaited, 1000, 3));
    for (size_t i = 0; i < COUNT(others); i++) assert(holds(others[i], SIZE, 5));
}

static int mappings(void) {
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int letter; (letter = getc(maps)) != EOF;) count += letter == '\n';
    return fclose(maps), count;
}

static sem_t started, may_exit;

static void *wait_and_exit(void *result) {
    sem_post(&started), sem_wait(&may_exit);
    pthread_exit(result);
}

/* Each thread's own stack takes two mappings, and the kernel's limit on those bounds the number of threads. */
static void having_thousands_of_threads(void) {
    static pthread_t threads[2000];
    const int count = COUNT(threads);
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 128 << 10);
    char *buffer = elided(1);
    int before = mappings();
    for (int i = 0; i < count; i++) assert(!pthread_create(&threads[i], &small, wait_and_exit, buffer) && !sem_wait(&started));
    assert(mappings() < before + 2 * count + count / 4);
    for (int i = 0; i < count; i += 2) {
        void *result;
        assert(!pthread_cancel(threads[i]) && !pthread_join(threads[i], &result) && result == PTHREAD_CANCELED);
    }
    for (int i = 1; i < count; i += 2) sem_post(&may_exit);
    for (int i = 1; i < count; i += 2) {
        void *result;
        assert(!pthread_join(threads[i], &result) && result == buffer);
    }
    /* libc keeps up to 40 MiB of stacks for reuse. */
    assert(mappings() < before + 800 && holds(buffer, SIZE, 1));
}

static volatile int is_returning;

static void *return_while_cancellable(void *result) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, 0);
    is_returning = 1;
    return result;
}

static void cancelling_threads_as_they_return(void) {
    char *buffer = elided(2);
    for (int round = 0; round < 500; round++) {
        pthread_t thread;
        is_returning = 0;
        assert(!pthread_create(&thread, 0, return_while_cancellable, 0));
        for (int spins = 0; !is_returning; spins++)
            if (spins > 100000) sched_yield();
        pthread_cancel(thread);
        assert(!pthread_join(thread, 0));
    }
    assert(holds(buffer, SIZE, 2));
}

/* Reads a message in two parts, copies it on whole and at an offset, and writes it out. */
static void *relay_messages(void *first) {
    const size_t size = SIZE / 4;
    int seed = 2 * (intptr_t)first, file = file_of(size, seed), sink = memfd_create("sink", 0);
    char *buffers = map(3 * SIZE);
    for (int round = 0; round < 2000; round++) {
        assert(pread(file, buffers, 100000, 0) == 100000);
        assert(pread(file, buffers + 100000, size - 100000, 100000) == (ssize_t)size - 100000);
        memcpy(buffers + SIZE + 77, buffers, size);
        memcpy(buffers + 2 * SIZE, buffers + SIZE + 77, size / 2);
        memcpy(buffers + 2 * SIZE + size / 2, buffers + SIZE + 77 + size / 2, size / 2);
        assert(pwrite(sink, buffers + 2 * SIZE, size, 0) == (ssize_t)size);
    }
    assert(holds(map_as(size, MAP_SHARED, sink), size, seed));
    return 0;
}

static void copying_unrelated_buffers(void) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) assert(!pthread_create(&threads[i], 0, relay_messages, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++) assert(!pthread_join(threads[i], 0));
}

MAIN(SCENARIO(copying_unrelated_buffers), SCENARIO(jumping_out_of_reads), SCENARIO(jumping_out_of_writes), SCENARIO(having_thousands_of_threads),
     SCENARIO(cancelling_threads_as_they_return), SCENARIO(jumping_in_many_threads), SCENARIO(leaving_a_read_and_coming_back))
