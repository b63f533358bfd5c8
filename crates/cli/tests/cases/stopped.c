// A process that is stopped inside a read or a write blocks no other holder of the connection, and spoils no byte.
#include "harness.h"

#include <stdint.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>

// A record is `len` bytes, all of which follow from the number in its first four.
static void make_record(char *record, size_t len, uint32_t number) {
    for (size_t i = 0; i < len; i++) record[i] = (char)(number * 31 + i / 3);
    memcpy(record, &number, sizeof number);
}

static uint32_t check_record(const char *record, size_t len) {
    uint32_t number;
    memcpy(&number, record, sizeof number);
    for (size_t i = sizeof number; i < len; i++) SAME(record[i], (char)(number * 31 + i / 3));
    return number;
}

enum { SMALL = 40, LARGE = 50000 };

static void send_record(int fd, size_t len, uint32_t number) {
    char record[LARGE];
    make_record(record, len, number);
    SAME(send(fd, record, len, 0), len);
}

static uint32_t receive_record(int fd, size_t len) {
    char record[LARGE];
    SAME(recv(fd, record, len, MSG_WAITALL), len);
    return check_record(record, len);
}

static void *shared_memory(size_t len) {
    return mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static void await_stop(pid_t child) {
    int status;
    SAME(waitpid(child, &status, WUNTRACED), child);
    CHECK(WIFSTOPPED(status));
}

static void end(pid_t child) {
    kill(child, SIGKILL);
    SAME(waitpid(child, NULL, 0), child);
}

// What a traced child shares with its parent.
static struct {
    atomic_bool has_returned;
    uint32_t number;
    char record[SMALL];
} *traced;

// Forks a child that makes `call` over and over, and stops before each.
static pid_t trace(void (*call)(void)) {
    traced = shared_memory(sizeof *traced);
    pid_t child = fork();
    if (!child) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0)) _exit(0);
        for (;; traced->has_returned = true) kill(getpid(), SIGSTOP), call();
    }
    int status;
    SAME(waitpid(child, &status, 0), child);
    if (!WIFSTOPPED(status)) puts("skipped: ptrace is not permitted"), exit(0);
    return child;
}

// Runs the child's call for so many instructions, and says whether it is still inside.
static bool step(pid_t child, int instructions) {
    traced->has_returned = false;
    while (instructions-- && !traced->has_returned) SAME(ptrace(PTRACE_SINGLESTEP, child, 0, 0), 0), await_stop(child);
    return !traced->has_returned;
}

static void finish_call(pid_t child) {
    SAME(ptrace(PTRACE_CONT, child, 0, 0), 0);
    await_stop(child);
}

// Each trial steps from the call's start, so the stride grows to keep a long call's cost in proportion to its length.
// Every instruction is tried with STRIDE=1, which takes minutes.
static int stride(int instructions) {
    return getenv("STRIDE") ? atoi(getenv("STRIDE")) : 13 + instructions / 12;
}

static void write_traced(void) {
    SAME(send(near, traced->record, SMALL, 0), SMALL);
}

CASE(a_writer_may_stop_at_any_instruction) {
    alarm(300);
    talk(near, far);
    pid_t child = trace(write_traced);
    make_record(traced->record, SMALL, 0);
    finish_call(child);
    SAME(receive_record(far, SMALL), 0);
    bool is_inside = true;
    for (int instructions = 1; is_inside; instructions += stride(instructions)) {
        is_inside = step(child, instructions);
        // Enough passes for the stream to reuse its memory, and for any late store to spoil a record.
        int from_child = 0;
        for (uint32_t number = 1; number <= 40; number++) {
            send_record(near, 500 * SMALL, number);
            if (number == 40) finish_call(child), send_record(near, SMALL, 0xffff);
            char first[SMALL];
            SAME(recv(far, first, SMALL, MSG_PEEK | MSG_WAITALL), SMALL);
            if (check_record(first, SMALL) == 0) from_child++, receive_record(far, SMALL);
            SAME(receive_record(far, 500 * SMALL), number);
        }
        while (receive_record(far, SMALL) == 0) from_child++;
        SAME(from_child, 1);
    }
    end(child);
}

static void read_traced(void) {
    SAME(recv(far, traced->record, SMALL, 0), SMALL);
}

CASE(a_reader_may_stop_at_any_instruction) {
    alarm(300);
    talk(near, far);
    pid_t child = trace(read_traced);
    send_record(near, SMALL, 0);
    finish_call(child);
    bool is_inside = true;
    for (int instructions = 1; is_inside; instructions += stride(instructions)) {
        send_record(near, SMALL, 1), send_record(near, SMALL, 2), send_record(near, SMALL, 3);
        char all[3 * SMALL];
        SAME(recv(far, all, sizeof all, MSG_PEEK | MSG_WAITALL), sizeof all);
        is_inside = step(child, instructions);
        // The child has the first record, or else it will have the last.
        bool has_first = receive_record(far, SMALL) == 2;
        if (!has_first) SAME(receive_record(far, SMALL), 2);
        SAME(receive_record(far, SMALL), 3);
        for (uint32_t number = 4; number < 44; number++) {
            size_t len = number % 2 ? 20000 : 700;
            send_record(near, len, number);
            SAME(receive_record(far, len), number);
        }
        if (!has_first) send_record(near, SMALL, 99);
        finish_call(child);
        SAME(check_record(traced->record, SMALL), has_first ? 1 : 99);
        FAILS(recv(far, all, 1, MSG_DONTWAIT), EAGAIN);
    }
    end(child);
}

// A writer's records are numbered from its own multiple of this. Each is sent once the last has been read, so that
// none waits for room, which would let another's split it.
enum { SERIES = 1 << 24, WRITERS = 3 };
static _Atomic uint32_t *acknowledged;

static void write_series(int writer) {
    for (uint32_t number = 0;; number++) {
        while (acknowledged[writer] + 2 < number) sched_yield();
        send_record(near, LARGE, writer * SERIES + number);
    }
}

static void *write_series_in_a_thread(void *writer) {
    write_series((int)(long)writer);
    return NULL;
}

// Checks records until one comes from `writer`.
static void read_until(int writer) {
    for (int from = -1; from != writer;) {
        uint32_t number = receive_record(far, LARGE);
        CHECK((from = number / SERIES) < WRITERS);
        SAME(number % SERIES, acknowledged[from]++);
    }
}

static void fix_buffers(void) {
    setsockopt(near, SOL_SOCKET, SO_SNDBUFFORCE, &(int){2 << 20}, sizeof(int));
    acknowledged = shared_memory(WRITERS * sizeof *acknowledged);
    alarm(120);
}

CASE(stopped_writers_hold_up_no_other_and_their_records_stay_whole) {
    fix_buffers();
    pid_t children[WRITERS] = {0};
    for (int writer = 1; writer < WRITERS; writer++)
        if (!(children[writer] = fork())) alarm(120), write_series(writer);
    for (uint32_t round = 0; round < 100; round++) {
        for (int writer = 1; writer < WRITERS; writer++) read_until(writer), kill(children[writer], SIGSTOP);
        for (int writer = 1; writer < WRITERS; writer++) await_stop(children[writer]);
        send_record(near, LARGE, round);
        read_until(0);
        for (int writer = 1; writer < WRITERS; writer++) kill(children[writer], SIGCONT);
    }
    for (int writer = 1; writer < WRITERS; writer++) end(children[writer]);
    // The only holder that is left carries on from whatever the others were doing.
    send_record(near, LARGE, 100);
    read_until(0);
}

CASE(a_thread_that_was_writing_before_the_fork_holds_up_no_child) {
    fix_buffers();
    pid_t parent = fork();
    if (parent) return close(near), close(far), reap(parent);
    alarm(120);
    spawn(write_series_in_a_thread, (void *)1);
    for (uint32_t round = 0; round < 20; round++) {
        read_until(1), read_until(1);
        pid_t child = fork();
        if (!child) {
            alarm(30);
            kill(getppid(), SIGSTOP);
            send_record(near, LARGE, round);
            read_until(0);
            kill(getppid(), SIGCONT);
            _exit(0);
        }
        reap(child);
    }
    _exit(0);
}

CASE(a_stopped_writer_does_not_hold_up_a_shutdown) {
    fix_buffers();
    pid_t child = fork();
    if (!child) alarm(120), write_series(1);
    read_until(1), kill(child, SIGSTOP), await_stop(child);
    SAME(shutdown(near, SHUT_WR), 0);
    for (char byte; recv(far, &byte, 1, MSG_PEEK);) read_until(1);
    acknowledged[1] += 10;
    int status;
    kill(child, SIGCONT);
    SAME(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE);
    expect_end(far);
}

CASE(a_read_that_fails_leaves_the_bytes_for_another_holder) {
    pid_t child = fork();
    if (!child) alarm(120), pause();
    void *volatile nowhere = NULL;
    put(near, "kept");
    await_readable(far);
    FAILS(recv(far, nowhere, 4, 0), EFAULT);
    expect(far, "kept");
    end(child);
}
