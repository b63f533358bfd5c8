/* Memory keeps its meaning through its whole life. */
#include "scenario.h"

#include <linux/io_uring.h>
#include <sys/shm.h>
#include <ucontext.h>

static void discarding(void) {
    char *buffer = elided(1);
    assert(!madvise(buffer + SIZE / 2, SIZE / 4, MADV_DONTNEED));
    assert(!bare(SYS_madvise, (long)buffer + 3 * SIZE / 4, SIZE / 4, MADV_DONTNEED, 0, 0));
    char *copy = memcpy(map(SIZE), buffer, SIZE);
    assert(holds(copy, SIZE / 2, 1) && is_zero(copy + SIZE / 2, SIZE / 2) && is_zero(buffer + SIZE / 2, SIZE / 2));
}

static void mapping_over(void) {
    char *buffer = elided(2);
    assert(mmap(buffer, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
    paint(buffer, SIZE, 4);
    assert(writes_as(buffer, SIZE, 4));
}

static void refilling_a_hole(void) {
    char *source = input(SIZE, 24), *copy = map(SIZE), *hole = map(16 * SIZE);
    munmap(hole, 16 * SIZE);
    memcpy(copy, source, SIZE);
    assert(mmap(hole, 16 * SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == hole);
    assert(holds(copy, SIZE, 24));
}

static void attaching_over(void) {
    char *buffer = elided(25);
    int segment = shmget(IPC_PRIVATE, SIZE, 0600);
    assert(shmat(segment, buffer, SHM_REMAP) == buffer && !shmctl(segment, IPC_RMID, 0));
    paint(buffer, SIZE, 28);
    assert(writes_as(buffer, SIZE, 28));
}

/* Each thread gets addresses that another has just unmapped, perhaps before zIO has heard of it. */
static void *recycle_addresses(void *first) {
    const size_t size = 128 << 10;
    int seed = 2 * (intptr_t)first;
    char *source = input(size, seed);
    for (int round = 0; round < 500; round++) {
        char *buffer = map(size);
        if (round % 2) memcpy(buffer, source, size);
        else paint(buffer, size, 100), assert(writes_as(buffer, size, 100));
        assert(!bare(SYS_munmap, (long)buffer, size, 0, 0, 0));
    }
    return 0;
}

static void recycled_addresses(void) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], 0, recycle_addresses, (void *)i);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], 0);
}

static void remapping(void) {
    char *buffer = map(2 * SIZE);
    elide_into(buffer + 70000, SIZE, 3);
    assert((buffer = mremap(buffer, 2 * SIZE, 8 * SIZE, MREMAP_MAYMOVE)) != MAP_FAILED);
    assert(holds(buffer + 70000, SIZE, 3));

    /* After this the descriptor would be kept while there is no handler. */
    assert(!setgid(getgid()));
    char *moved = map(2 * SIZE);
    assert(bare(SYS_mremap, (long)elided(4), SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, (long)moved) == (long)moved);
    assert(writes_as(moved, SIZE, 4) && holds(moved, SIZE, 4) && is_zero(moved + SIZE, SIZE / 2));
    /* The handler ends here, and must leave nothing registered. */
    if (!fork()) _exit(0);
    assert(is_zero(moved + SIZE, SIZE));
}

/* Its pages are all the shared page of zeros, and the guards keep it from merging with a neighbour. */
static void remapping_an_unwritten_source(void) {
    char *guarded = mmap(0, 4 * SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *source = guarded + SIZE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    assert(mmap(source, 2 * SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) == source);
    assert(read(file_of(2 * SIZE, 29), source, 2 * SIZE) == 2 * SIZE);
    assert(mmap(source, 2 * SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) == source && is_zero(source, 2 * SIZE));
    memcpy(map(SIZE), source + SIZE / 2, SIZE);
    source[0] = source[2 * SIZE - 1] = 1;
    assert(mremap(source, 2 * SIZE, 8 * SIZE, MREMAP_MAYMOVE) != MAP_FAILED);
}

static void several_mappings(void) {
    char *buffer = map(SIZE);
    assert(!madvise(buffer + SIZE / 4 + PAGE, SIZE / 2, MADV_RANDOM));
    assert(holds(elide_into(buffer, SIZE, 23), SIZE, 23));
    pid_t child = (elide_into(buffer, SIZE, 26), fork());
    if (!child) _exit(!holds(buffer, SIZE, 26));
    assert(succeeds(child));
}

static void reallocating(void) {
    char *buffer = elide_into(malloc(SIZE), SIZE, 5);
    for (size_t size = 2 * SIZE; size < 40 * SIZE; size *= 2) buffer = realloc(buffer, size);
    assert(is_absent(buffer + SIZE / 2) && writes_as(buffer, SIZE, 5));
    assert(holds(buffer = realloc(buffer, SIZE / 2), SIZE / 2, 5));
    for (int round = 0; round < 8; round++) {
        free(elide_into(malloc(SIZE), SIZE, 6));
        assert(is_zero(buffer = calloc(1, SIZE), SIZE));
        free(buffer);
    }
}

static sigjmp_buf recovery;
static void recover(int signal) { siglongjmp(recovery, signal); }

static void protecting(void) {
    char *buffer = elided(7), *source = input(SIZE, 8), *guarded = map(SIZE);
    assert(!mprotect(buffer, SIZE, PROT_NONE));
    assert(write(memfd_create("output", 0), buffer, SIZE) < 0 && errno == EFAULT);
    assert(!mprotect(buffer, SIZE, PROT_READ) && holds(buffer, SIZE, 7));

    assert(!mprotect(guarded + SIZE / 2, PAGE, PROT_READ));
    signal(SIGSEGV, recover);
    if (!sigsetjmp(recovery, 1)) memcpy(guarded, source, SIZE), abort();
    if (!sigsetjmp(recovery, 1)) memcpy(buffer, source, SIZE), abort();
    assert(is_zero(guarded + SIZE / 2, PAGE) && holds(buffer, SIZE, 7));
}

static void locking(void) {
    char *buffer = elide_into(map(SIZE / 4), SIZE / 4, 9);
    assert(!mlock(buffer, SIZE / 4) && !is_absent(buffer + SIZE / 8) && holds(buffer, SIZE / 4, 9));
    memcpy(buffer, input(SIZE / 4, 10), SIZE / 4);
    assert(!is_absent(buffer + SIZE / 8) && holds(buffer, SIZE / 4, 10));
}

static void shared_and_file_memory(void) {
    char *source = elided(11);
    int file = memfd_create("shared", 0);
    assert(!ftruncate(file, SIZE));
    char *shared = map_as(SIZE, MAP_SHARED, file), *twin = map_as(SIZE, MAP_SHARED, file);
    memcpy(shared, source, SIZE);
    assert(holds(twin, SIZE, 11));

    /* As a source it must stay shared, and a copy of it must not follow later changes. */
    char *copy = memcpy(map(SIZE), shared, SIZE);
    paint(twin, SIZE, 14);
    assert(holds(copy, SIZE, 11) && holds(shared, SIZE, 14));

    char *private = memcpy(map_as(SIZE, MAP_PRIVATE, file), source, SIZE);
    assert(holds(private, SIZE, 11) && holds(twin, SIZE, 14));
}

/* A registered buffer is read through its pinned pages, whatever the page tables say. */
static void pinned_memory(void) {
    struct io_uring_params layout = {0};
    int ring = bare(SYS_io_uring_setup, 1, (long)&layout, 0, 0, 0), file = memfd_create("output", 0);
    struct iovec buffer = {elided(13), SIZE};
    if (ring < 0) return; /* No io_uring, so no pins. */
    assert(!bare(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, (long)&buffer, 1, 0));
    memcpy(buffer.iov_base, input(SIZE, 16), SIZE);
    memcpy(map(SIZE), buffer.iov_base, SIZE);

    char *queue = map_as(PAGE, MAP_SHARED, ring);
    struct io_uring_sqe *entry = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    *entry = (struct io_uring_sqe){.opcode = IORING_OP_WRITE_FIXED, .fd = file, .addr = (long)buffer.iov_base, .len = SIZE};
    __atomic_store_n((unsigned *)(queue + layout.sq_off.tail), 1, __ATOMIC_RELEASE);
    assert(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0) == 1);
    assert(holds(map_as(SIZE, MAP_SHARED, file), SIZE, 16));
}

/* A pipe keeps its own references to spliced pages, which here are parts of a huge one. */
static void spliced_memory(void) {
    char *huge = (char *)((uintptr_t)map(6 * SIZE) / (2 * SIZE) * (2 * SIZE) + 2 * SIZE), *back = map(SIZE);
    int link[2];
    madvise(huge, 2 * SIZE, MADV_HUGEPAGE);
    assert(read(file_of(2 * SIZE, 21), huge, 2 * SIZE) == 2 * SIZE && !pipe(link));
    char *earlier = elided(22);
    assert(vmsplice(link[1], &(struct iovec){huge, 8 * PAGE}, 1, 0) == (ssize_t)(8 * PAGE));
    char *copy = memcpy(map(SIZE), huge, SIZE);
    memcpy(huge + SIZE, copy, SIZE);
    assert(read(link[0], back, SIZE) == (ssize_t)(8 * PAGE) && holds(back, 8 * PAGE, 21));
    assert(holds(huge, SIZE, 21) && holds(huge + SIZE, SIZE, 21) && holds(earlier, SIZE, 22));
}

/* Copies at every depth, so that zIO's own calls are the first to reach each part of the stack. */
static void descend(int depth, char *to, const char *from) {
    volatile char frame[200];
    frame[0] = depth;
    memmove(to + depth % 2 * 5000, from, 100000);
    if (depth) descend(depth - 1, to, from);
    assert(frame[0] == (char)depth);
}

static void coroutine(void) {
    char *to = map(SIZE);
    descend(1500, to, input(SIZE, 15));
    assert(holds(to, 100000, 15));
}

static void elided_stack(void) {
    ucontext_t back, context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = elided(14), .ss_size = SIZE}, context.uc_link = &back;
    makecontext(&context, coroutine, 0);
    assert(!swapcontext(&back, &context));
}

static char *own_stack;

static void save_own_stack(void) { memcpy(map(SIZE), own_stack, SIZE); }

static void copied_stack(void) {
    ucontext_t back, context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = own_stack = input(SIZE, 27), .ss_size = SIZE}, context.uc_link = &back;
    makecontext(&context, save_own_stack, 0);
    assert(!swapcontext(&back, &context) && holds(elided(27), SIZE, 27));
}

static char *being_read;
static volatile int finished;

static void *keep_reading(void *unused) {
    while (!finished)
        for (size_t at = 0; at < SIZE; at += 4001) assert(((volatile char *)being_read)[at] == byte_of(17, at));
    return unused;
}

static void source_in_use(void) {
    char *to = map(SIZE);
    pthread_t reader;
    being_read = input(SIZE, 17);
    pthread_create(&reader, 0, keep_reading, 0);
    for (int round = 0; round < 100; round++) memcpy(to, being_read, SIZE);
    finished = 1;
    assert(!pthread_join(reader, 0) && holds(to, SIZE, 17));
}

static size_t count_absent(const char *first, size_t count, size_t stride) {
    size_t absent = 0;
    for (size_t i = 0; i < count; i++) absent += is_absent(first + i * stride);
    return absent;
}

static void many_spans(void) {
    const size_t size = 4 * PAGE, count = 2500;
    char *source = input(size, 18), *buffers = map(2 * count * size);
    for (size_t i = 0; i < count; i++) memcpy(buffers + 2 * i * size, source, size);
    size_t absent = count_absent(buffers, count, 2 * size);
    assert(absent > 2000 && absent <= 2048 && !is_absent(buffers));
    for (size_t i = 0; i < count; i++) assert(holds(buffers + 2 * i * size, size, 18));
}

static void many_bytes(void) {
    char *source = input(SIZE, 19), *buffers = map(300 * SIZE);
    for (size_t i = 0; i < 300; i++) memcpy(buffers + i * SIZE, source, SIZE);
    size_t absent = count_absent(buffers, 300, SIZE);
    assert(absent > 100 && absent <= 256 && holds(buffers, SIZE, 19) && holds(buffers + 299 * SIZE, SIZE, 19));
}

static void many_originals(void) {
    char *source = map(SIZE), *buffers = map(150 * SIZE);
    int file = file_of(SIZE, 20);
    for (size_t i = 0; i < 150; i++) {
        assert(pread(file, source, SIZE, 0) == SIZE);
        memcpy(buffers + i * SIZE, source, SIZE);
    }
    size_t absent = count_absent(buffers, 150, SIZE);
    assert(absent > 90 && absent <= 128 && holds(buffers, SIZE, 20) && holds(buffers + 149 * SIZE, SIZE, 20));
}

/* Each copy leaves a little of the last one's original in use. */
static void shrinking_copies(void) {
    char *source = map_as(8 * SIZE, MAP_SHARED, file_of(8 * SIZE, 21)), *buffer = map(8 * SIZE);
    assert(read(file_of(8 * SIZE, 21), source, 8 * SIZE) == 8 * SIZE);
    size_t before = mapped_bytes();
    for (size_t round = 0; round < 60; round++) {
        memcpy(buffer, source, 8 * SIZE - round * PAGE);
        assert(mapped_bytes() < before + 250 * SIZE);
    }
    assert(holds(buffer, 8 * SIZE, 21));
}

static void no_room_for_two(void) {
    char *block = malloc(40 * SIZE);
    size_t pages;
    elide_into(block + SIZE, SIZE, 4);
    assert(fscanf(fopen("/proc/self/statm", "r"), "%zu", &pages) == 1);
    assert(!setrlimit(RLIMIT_AS, &(struct rlimit){pages * PAGE + 20 * SIZE, RLIM_INFINITY}));
    assert((block = realloc(block, 41 * SIZE)) && holds(block + SIZE, SIZE, 4));
}

MAIN(SCENARIO(shrinking_copies), SCENARIO(no_room_for_two), SCENARIO(discarding), SCENARIO(mapping_over), SCENARIO(recycled_addresses), SCENARIO(remapping),
     SCENARIO(reallocating), SCENARIO(protecting), SCENARIO(locking), SCENARIO(shared_and_file_memory),
     SCENARIO(pinned_memory), SCENARIO(elided_stack), SCENARIO(source_in_use), SCENARIO(many_spans),
     SCENARIO(many_bytes), SCENARIO(spliced_memory), SCENARIO(several_mappings),
     SCENARIO(refilling_a_hole), SCENARIO(attaching_over), SCENARIO(copied_stack), SCENARIO(remapping_an_unwritten_source), SCENARIO(many_originals))
