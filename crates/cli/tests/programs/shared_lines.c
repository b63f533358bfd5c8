// Counts the cache lines that two threads both keep writing, as each trades messages on connections of its own.
//
// Usage: shared_lines small|large. It prints how many lines each wrote, and then up to ten that both did. It is for x86-64.
//
// The threads take turns. During a turn all memory but their stacks is read-only, and each store faults, is noted, and is then
// allowed for a single step.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "../cases/harness.h"

enum { PAGE = 4096, LINE = 64, PAIRS = 2, ROUNDS = 40, OFTEN = 2 * ROUNDS, TRAP_FLAG = 0x100, STACK = 1 << 20, SLOTS = 1 << 14 };

// It is never protected.
static struct tracer {
    char stacks[2][STACK];
    struct { uintptr_t line, writer; int writes[2]; } lines[SLOTS];
    struct { uintptr_t start, end; } ranges[1024];
    uintptr_t open_pages[8], main_stack;
    int range_count, open_count, bytes, cpus[2], sets[2], ends[2][PAIRS][2];
    _Atomic int step, current;
} *tracer;

// The library must not see the tracer's own calls.
static long raw(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
}

__attribute__((naked)) static void restore(void) { __asm__("mov $15, %eax; syscall"); }

static void on_fault(int signal, siginfo_t *info, void *context) {
    uintptr_t line = (uintptr_t)info->si_addr / LINE, page = (uintptr_t)info->si_addr / PAGE * PAGE;
    size_t slot = line * 31 % SLOTS;
    while (tracer->lines[slot].line && tracer->lines[slot].line != line) slot = (slot + 1) % SLOTS;
    tracer->lines[slot].line = line;
    tracer->lines[slot].writer = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    tracer->lines[slot].writes[tracer->current]++;
    if (tracer->open_count == 8 || raw(SYS_mprotect, page, PAGE, PROT_READ | PROT_WRITE, 0)) raw(SYS_exit_group, signal, 0, 0, 0);
    tracer->open_pages[tracer->open_count++] = page;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
}

static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    while (tracer->open_count) raw(SYS_mprotect, tracer->open_pages[--tracer->open_count], PAGE, PROT_READ, 0);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
}

static void handle(int signal, void *handler) {
    enum { HAS_RESTORER = 0x04000000 };
    struct { void *handler; long flags; void *restorer; long mask; } action = {handler, SA_SIGINFO | HAS_RESTORER, restore, 0};
    SAME(raw(SYS_rt_sigaction, signal, (long)&action, 0, 8), 0);
}

static void find_writable_memory(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t start, end;
    char access[5];
    tracer->range_count = 0;
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, access) == 3)
        if (access[1] == 'w' && start != (uintptr_t)tracer && !(start <= tracer->main_stack && tracer->main_stack < end))
            tracer->ranges[tracer->range_count++] = (typeof(*tracer->ranges)){start, end};
    fclose(maps);
}

static void protect(int access) {
    for (int n = 0; n < tracer->range_count; n++)
        raw(SYS_mprotect, tracer->ranges[n].start, tracer->ranges[n].end - tracer->ranges[n].start, access, 0);
}

// One message goes each way on each pair, and then the thread waits in vain.
static void trade(int thread) {
    char message[tracer->bytes];
    struct epoll_event event;
    memset(message, 0, sizeof message);
    for (int n = 0; n < 2 * PAIRS; n++) {
        int *ends = tracer->ends[thread][n / 2];
        SAME(write(ends[n % 2], message, sizeof message), sizeof message);
        SAME(epoll_wait(tracer->sets[thread], &event, 1, PATIENCE_MS), 1);
        for (long left = sizeof message, got; left; left -= got) CHECK((got = read(event.data.fd, message, left)) > 0);
    }
    SAME(epoll_wait(tracer->sets[thread], &event, 1, 1), 0);
}

static void await_step(int step) {
    while (tracer->step < step) raw(SYS_nanosleep, (long)&(struct timespec){0, 1000000}, 0, 0, 0);
}

static void *run(void *number) {
    int thread = (long)number;
    cpu_set_t cpu = {0};
    CPU_SET(tracer->cpus[thread], &cpu);
    SAME(sched_setaffinity(0, sizeof cpu, &cpu), 0);
    for (int n = 0; n < ROUNDS; n++) trade(thread);
    tracer->step++;
    await_step(2 + thread);
    find_writable_memory();
    tracer->current = thread;
    protect(PROT_READ);
    for (int n = 0; n < ROUNDS; n++) trade(thread);
    protect(PROT_READ | PROT_WRITE);
    tracer->step++;
    await_step(4);
    return 0;
}

static void count_lines(int bytes) {
    tracer = mmap(0, sizeof *tracer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    tracer->main_stack = (uintptr_t)&bytes;
    tracer->bytes = bytes;
    cpu_set_t cpus;
    SAME(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    for (int cpu = 0, found = 0; found < 2; cpu++)
        if (CPU_ISSET(cpu, &cpus)) tracer->cpus[found++] = cpu;
    // The two threads' descriptors and allocations are interleaved. Each socket has been in another set first.
    int first_set = epoll_create1(0);
    for (int n = 0; n < 2; n++) tracer->sets[n] = epoll_create1(0);
    for (int n = 0; n < 2 * PAIRS; n++) {
        int *ends = tracer->ends[n % 2][n / 2];
        open_connection();
        ends[0] = near, ends[1] = far;
        for (int side = 0; side < 2; side++) {
            struct epoll_event event = {EPOLLIN, {.fd = ends[side]}};
            SAME(epoll_ctl(first_set, EPOLL_CTL_ADD, ends[side], &event), 0);
            SAME(write(ends[!side], "x", 1), 1);
            SAME(epoll_wait(first_set, &event, 1, PATIENCE_MS), 1);
            SAME(read(ends[side], &(char){0}, 1), 1);
            SAME(epoll_ctl(first_set, EPOLL_CTL_DEL, ends[side], 0), 0);
            SAME(epoll_ctl(tracer->sets[n % 2], EPOLL_CTL_ADD, ends[side], &event), 0);
        }
    }
    handle(SIGSEGV, on_fault);
    handle(SIGTRAP, on_step);
    pthread_t threads[2];
    for (long n = 0; n < 2; n++) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, tracer->stacks[n], STACK);
        SAME(pthread_create(threads + n, &attributes, run, (void *)n), 0);
    }
    for (int n = 0; n < 2; n++) pthread_join(threads[n], 0);
    // Only what is done in half of the exchanges counts, and so not checking that the service is alive, or waking it.
    int written[2] = {0};
    for (int slot = 0; slot < SLOTS; slot++)
        for (int n = 0; n < 2; n++) written[n] += tracer->lines[slot].writes[n] >= OFTEN;
    printf("%d %d\n", written[0], written[1]);
    for (int slot = 0, shown = 0; slot < SLOTS && shown < 10; slot++) {
        int *writes = tracer->lines[slot].writes;
        Dl_info code;
        if (writes[0] < OFTEN || writes[1] < OFTEN) continue;
        CHECK(dladdr((void *)tracer->lines[slot].writer, &code));
        uintptr_t offset = tracer->lines[slot].writer - (uintptr_t)code.dli_fbase;
        printf("%d and %d times, as by %s %#lx\n", writes[0], writes[1], code.dli_fname, offset);
        shown++;
    }
}

CASE(small) { count_lines(64); }
CASE(large) { count_lines(1500); }
