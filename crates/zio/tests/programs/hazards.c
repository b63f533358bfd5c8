/* Memory, limits and kernels with which zIO must make real copies, and children that it does not hear of. */
#include "scenario.h"

#include <linux/capability.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/prctl.h>

enum { SECRET = 78, PART = SIZE / 4 };

/* Whether any private memory, dumpable or not, holds the 64 bytes of the secret at `offset`. */
static int secret_is_somewhere(size_t offset) {
    size_t start, end;
    char line[512], access[5], page[1 << 16];
    FILE *maps = fopen("/proc/self/maps", "r");
    int memory = open("/proc/self/mem", O_RDONLY), found = 0;
    while (!found && fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%zx-%zx %4s", &start, &end, access) != 3 || strcmp(access, "rw-p")) continue;
        for (; start < end && !found; start += PAGE) {
            if (is_absent((char *)start) || bare(SYS_pread64, memory, (long)page, PAGE, start, 0) < 0) continue;
            for (size_t at = 0, run = 0; at < PAGE && !found; at++)
                found = (run = page[at] == byte_of(SECRET, offset + run) ? run + 1 : 0) == 64;
        }
    }
    return fclose(maps), close(memory), found;
}

static void lock(char *at) { assert(!mlock(at, PART)); }
static void lock_on_fault(char *at) { assert(!mlock2(at, PART, MLOCK_ONFAULT)); }
static void keep_from_dumps(char *at) { assert(!madvise(at, PART, MADV_DONTDUMP)); }
static void wipe_on_fork(char *at) { assert(!syscall(SYS_madvise, at, PART, MADV_WIPEONFORK)); }
static void lock_unseen(char *at) { assert(!bare(SYS_mlock, (long)at, PART, 0, 0, 0)); }
static void keep_from_dumps_unseen(char *at) { assert(!bare(SYS_madvise, (long)at, PART, MADV_DONTDUMP, 0, 0)); }

static void map_locked(char *at) {
    assert(mmap(at, PART, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_LOCKED, -1, 0) == at);
}

static void move_a_secret_there(char *at) {
    char *old = map(PART);
    keep_from_dumps(old);
    assert(mremap(old, PART, PART, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
}

/* In a new process, copies the secret between two buffers, of which `mark` is applied to one, and wipes both. */
static void check_secret(void (*mark)(char *), int side, int is_marked_late) {
    pid_t child = fork();
    if (child) return assert(succeeds(child));
    char *buffers[] = {map(PART), map(PART)};
    int file = file_of(PART, SECRET);
    if (!is_marked_late) mark(buffers[side]);
    for (int round = 0; round < 3; round++)
        assert(pread(file, buffers[0], PART, 0) == PART), memcpy(buffers[1], buffers[0], PART);
    assert(is_absent(buffers[1] + PART / 2) == is_marked_late);
    if (is_marked_late) mark(buffers[side]);
    assert(holds(buffers[1], PART, SECRET));
    explicit_bzero(buffers[0], PART), explicit_bzero(buffers[1], PART);
    _exit(secret_is_somewhere(0) || secret_is_somewhere(PART / 2));
}

static void check_marks_that_come_first(void) {
    void (*marks[])(char *) = {lock, lock_on_fault, keep_from_dumps, wipe_on_fork, lock_unseen, map_locked, move_a_secret_there};
    for (size_t i = 0; i < 2 * COUNT(marks); i++) check_secret(marks[i / 2], i % 2, 0);
}

static void keeping_secrets(void) {
    check_secret(keep_from_dumps_unseen, 0, 0), check_secret(keep_from_dumps_unseen, 1, 0);
    check_marks_that_come_first();
    void (*marks[])(char *) = {lock, lock_on_fault, keep_from_dumps, wipe_on_fork};
    for (size_t i = 0; i < 2 * COUNT(marks); i++) check_secret(marks[i / 2], i % 2, 1);

    char *source = input(PART, SECRET), *copy = map(PART);
    char *earlier = elided(1);
    assert(!mlockall(MCL_CURRENT | MCL_ONFAULT) && holds(earlier, SIZE, 1) && !munmap(earlier, SIZE));
    explicit_bzero(memcpy(copy, source, PART), PART), explicit_bzero(source, PART);
    assert(!secret_is_somewhere(PART / 2));
}

/* The page in which two copies meet is put together in zIO's heap before it is filled. */
static void locking_a_secret_of_two_copies(void) {
    const size_t seam = PART / 2 + 100;
    char *buffer = elide_into(map(PART), PART, SECRET), *other = input(PART, SECRET);
    memcpy(buffer + seam, other + seam, PART - seam);
    assert(is_absent(buffer + seam));
    lock(buffer), explicit_bzero(buffer, PART), explicit_bzero(other, PART);
    assert(!secret_is_somewhere(seam + 100));
}

static void reading_across_a_span_and_a_secret(void) {
    char *buffer = map(SIZE);
    keep_from_dumps(buffer), elide_into(buffer + PART, SIZE - PART, 2);
    assert(read(file_of(SIZE, SECRET), buffer, SIZE) == SIZE && holds(buffer, SIZE, SECRET));
    explicit_bzero(buffer, SIZE);
    assert(!secret_is_somewhere(PART / 2));
}

static int is_dumped(const char *address) {
    size_t start, end;
    char line[512];
    int is_inside = 0;
    FILE *smaps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, smaps) && !(is_inside && !strncmp(line, "VmFlags:", 8)))
        if (sscanf(line, "%zx-%zx", &start, &end) == 2) is_inside = start <= (size_t)address && (size_t)address < end;
    assert(is_inside && !fclose(smaps));
    return !strstr(line, " dd");
}

/* This ends only if zIO comes to notice the advice, which covers one end of the buffer or the other. */
static void marking_a_span_unseen(void) {
    for (size_t offset = 0; offset < SIZE; offset += SIZE - PART) {
        char *pages = map(2 * SIZE), *buffer = elide_into(pages + 16, SIZE - 32, 3), *source = input(SIZE, 3);
        char *secret = pages + offset + PART / 2;
        keep_from_dumps_unseen(pages + offset);
        while (is_absent(secret)) memcpy(buffer, source, SIZE - 32), usleep(10000);
        assert(holds(buffer, SIZE - 32, 3) && !is_dumped(secret));
    }
}

static void cover(const char *path) {
    assert(!unshare(CLONE_NEWNS) && !mount(0, "/", 0, MS_REC | MS_PRIVATE, 0) && !mount("none", path, "tmpfs", 0, 0));
}

/* Without /proc, no scan can find the advice first. */
static void marking_unseen_with_no_proc(void) {
    char *source = input(SIZE, 17), *buffer = map(SIZE);
    cover("/proc");
    for (size_t offset = 0; offset < SIZE; offset += PART) {
        char *other = map(SIZE);
        keep_from_dumps_unseen(other + offset);
        assert(holds(memcpy(other, source, SIZE), SIZE, 17) && holds(memcpy(buffer, other, SIZE), SIZE, 17));
        assert(holds(other, SIZE, 17) && !umount("/proc") && is_dumped(buffer + PART));
        for (size_t at = 0; at < SIZE; at += PART / 2) assert(is_dumped(other + at) == (at - offset >= PART));
        assert(!mount("none", "/proc", "tmpfs", 0, 0));
    }
}

static void having_no_proc(void) {
    cover("/proc"), cover("/sys");
    char *source = input(SIZE, 4), *secret = map(PART);
    keep_from_dumps(secret), memcpy(secret, source, PART);
    assert(!is_absent(secret + PART / 2) && holds(secret, PART, 4) && holds(memcpy(map(SIZE), source, SIZE), SIZE, 4));
}

/* Makes thousands of spans and faults if it can, which takes zIO's own heap further than it has been. */
static void copy_under(void (*restrict_memory)(void)) {
    const size_t size = 4 * PAGE, count = 1500;
    char *before = elided(5), *small = input(size, 6), *large = input(SIZE, 7), *buffers = map(2 * count * size);
    restrict_memory();
    for (size_t i = 0; i < count; i++) memcpy(buffers + 2 * i * size, small, size);
    for (size_t i = 0; i < 100; i++) memcpy(before + SIZE / 2 + i * 5001 % PART, small, size);
    for (size_t i = 0; i < count; i++) assert(holds(buffers + 2 * i * size, size, 6));
    assert(holds(memcpy(buffers, large, SIZE), SIZE, 7) && holds(before, SIZE / 2, 5));
    pid_t child = fork();
    if (!child) _exit(!holds(before, SIZE / 2, 5) || !holds(buffers, SIZE, 7));
    assert(succeeds(child));
}

static void limit_unseen(int resource) { assert(!bare(SYS_prlimit64, 0, resource, (long)&(struct rlimit){1, 1}, 0, 0)); }
static void limit_addresses_unseen(void) { limit_unseen(RLIMIT_AS); }
static void limit_data_unseen(void) { limit_unseen(RLIMIT_DATA); }

static void use_up_mappings(void) {
    for (int access = 0; mmap(0, PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;) access ^= PROT_READ;
}

static void running_out_of_addresses(void) { copy_under(limit_addresses_unseen); }
static void running_out_of_data(void) { copy_under(limit_data_unseen); }
static void running_out_of_mappings(void) { copy_under(use_up_mappings); }

static void copying_for_real(void) {
    char *copy = memcpy(map(SIZE), input(SIZE, 8), SIZE);
    assert(!is_absent(copy + SIZE / 2) && holds(copy, SIZE, 8));
}

static void start_again(void) { execl("/proc/self/exe", "hazards", "copying_for_real", (char *)0), abort(); }

static void setting_a_limit(void) {
    char *buffer = elided(9);
    assert(!setrlimit(RLIMIT_AS, &(struct rlimit){1L << 40, RLIM_INFINITY}));
    assert(!is_absent(buffer + SIZE / 2) && holds(buffer, SIZE, 9));
    copying_for_real(), start_again();
}

static void having_an_old_kernel(void) { personality(UNAME26), start_again(); }

static void having_huge_pages_everywhere(void) {
    cover("/sys/kernel/mm/transparent_hugepage");
    assert(dprintf(creat("/sys/kernel/mm/transparent_hugepage/enabled", 0644), "[always] madvise never\n") > 0);
    start_again();
}

static void tuning_malloc_for_huge_pages(void) { setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1", 1), start_again(); }

static void asking_for_huge_pages(void) {
    char *huge = map(16 * SIZE) + 4 * SIZE, *unseen = map(16 * SIZE) + 4 * SIZE, *source = input(SIZE, 10);
    assert(!madvise(huge, 4 * SIZE, MADV_HUGEPAGE));
    memcpy(huge, source, SIZE), memcpy(map(SIZE), huge, SIZE);
    assert(!is_absent(huge + SIZE / 2) && holds(huge, SIZE, 10));
    assert(holds(elide_into(map(8 * SIZE) + 4 * SIZE, SIZE, 11), SIZE, 11));
    /* This ends only if zIO comes to notice the advice. */
    assert(!bare(SYS_madvise, (long)unseen, 4 * SIZE, MADV_HUGEPAGE, 0, 0));
    do assert(!madvise(unseen, SIZE, MADV_DONTNEED)), memcpy(unseen, source, SIZE), usleep(10000);
    while (is_absent(unseen + SIZE / 2));
}

/* The child of a daemon outlives a parent that exits at once, with much left to fill. */
static void exiting_after_an_unseen_fork(void) {
    int verdict[2];
    char right = 0;
    assert(!pipe(verdict));
    if (!fork()) {
        char *source = input(SIZE, 12), *buffers = map(64 * SIZE);
        for (size_t i = 0; i < 64; i++) memcpy(buffers + i * SIZE, source, SIZE);
        assert(is_absent(buffers + SIZE / 2));
        if (fork_unseen()) bare(SYS_exit_group, 0, 0, 0, 0, 0);
        right = holds(buffers + 63 * SIZE, SIZE, 12) && holds(buffers, SIZE, 12);
        _exit(write(verdict[1], &right, 1) != 1);
    }
    assert(!close(verdict[1]) && read(verdict[0], &right, 1) == 1 && right);
}

static void forking_unseen_with_no_descriptors(void) {
    char *buffer = elided(13);
    assert(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
    pid_t child = fork_unseen();
    if (!child) _exit(!holds(buffer, SIZE, 13));
    assert(succeeds(child));
}

/* Starts the scenario again without CAP_SYS_PTRACE. Root still opens /dev/userfaultfd, but is told of no forks. */
static void give_up_ptrace_for(const char *scenario) {
    if (!prctl(PR_CAPBSET_READ, CAP_SYS_PTRACE)) return;
    assert(!prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE));
    execl("/proc/self/exe", "hazards", scenario, (char *)0), abort();
}

#define give_up_ptrace() give_up_ptrace_for(__func__)

static void forking_unreported(void) {
    give_up_ptrace();
    for (int way = 0; way < 4; way++) {
        char *buffer = elided(way);
        if (way == 2) signal(SIGSEGV, _exit);
        pid_t child = way == 3 ? fork() : fork_unseen();
        if (!child) _exit(way == 1 ? !writes_as(buffer, SIZE, way) : !holds(buffer, SIZE, way));
        assert(succeeds(child) && holds(buffer, SIZE, way));
    }

    char *own = map(SIZE);
    assert(!madvise(own, SIZE, MADV_DONTFORK) && holds(memcpy(own, input(SIZE, 14), SIZE), SIZE, 14));
    pid_t child = fork();
    if (!child) _exit(!msync(own, SIZE, MS_ASYNC));
    assert(succeeds(child));
}

/* The child cannot have the bytes that are in the log, and must not find new zeros in their place. */
static void forking_unreported_with_a_log(void) {
    give_up_ptrace();
    char *buffer = elided(15);
    assert(!chdir(getenv("TASIO_PERSIST")) && write(creat("appended", 0600), buffer, SIZE) == SIZE);
    assert(read(file_of(SIZE, 16), buffer, SIZE) == SIZE && is_absent(buffer + SIZE / 2));
    pid_t child = fork_unseen();
    if (!child) _exit(mmap(buffer, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == buffer);
    assert(succeeds(child) && holds(buffer, SIZE, 16));
}

static char *map_unseen(char *hint, size_t size, int flags) {
    return (char *)bare(SYS_mmap, (long)hint, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1);
}

/* Each asks for memory, with no call into zIO, in a way that could be granted at the address of `buffer`. */
static void allocate_much(char *buffer) { for (int i = 0; i < 4000; i++) assert(malloc(SIZE / 4) && buffer); }
static void map_pages(char *buffer) { for (int i = 0; i < 20000; i++) assert((long)map_unseen(0, PAGE, 0) > 0 && buffer); }
static void map_with_a_hint(char *buffer) { assert((long)map_unseen(buffer, SIZE, 0) > 0); }
static void grow_a_neighbour(char *buffer) { bare(SYS_mremap, (long)buffer - PAGE, PAGE, PAGE + PART, 0, 0); }

static void map_in_children(void) {
    void (*ways[])(char *) = {allocate_much, map_pages, map_with_a_hint, grow_a_neighbour};
    for (size_t way = 0; way < COUNT(ways); way++) {
        char *buffer = elide_into(map(SIZE + PAGE) + PAGE, SIZE, way);
        pid_t child = fork_unseen();
        if (!child) ways[way](buffer), _exit(!holds(buffer, SIZE, way));
        assert(succeeds(child) && holds(buffer, SIZE, way));
    }
}

static void mapping_in_an_unreported_child(void) {
    give_up_ptrace();
    char *inherited = map(SIZE);
    map_in_children();
    pid_t child = fork();
    if (!child) elide_into(inherited, SIZE, 19), map_in_children(), _exit(0);
    assert(succeeds(child));
}

static void mapping_in_the_legacy_layout(void) {
    personality(ADDR_COMPAT_LAYOUT), give_up_ptrace();
    map_in_children();
}

static void check_child_after_mapping(char *buffer, int flags) {
    memcpy(buffer, input(SIZE, 20), SIZE);
    pid_t child = fork_unseen();
    if (!child) {
        for (int i = 0; i < 2000; i++) map_unseen(0, PART, flags);
        _exit(!holds(buffer, SIZE, 20));
    }
    assert(succeeds(child));
}

/* The kernel would reach a hole in either of these buffers first. */
static void copying_in_front_of_the_decoy(void) {
    char *early = map(SIZE);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    assert(!bare(SYS_capget, (long)&header, (long)sets, 0, 0, 0));
    sets[0].effective &= ~(1u << CAP_SYS_PTRACE);
    assert(!bare(SYS_capset, (long)&header, (long)sets, 0, 0, 0));
    check_child_after_mapping(early, 0);
#ifdef MAP_32BIT
    check_child_after_mapping(map_as(SIZE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1), MAP_32BIT);
#endif
    map_in_children();
}

static void limiting_memory_unreported(void) {
    give_up_ptrace();
    pid_t child = fork();
    if (!child) _exit(mlockall(MCL_CURRENT | MCL_ONFAULT) || mapped_bytes() > 1024 * SIZE);
    assert(succeeds(child) && holds(elided(21), SIZE, 21));
    assert(!setrlimit(RLIMIT_AS, &(struct rlimit){1024 * SIZE, RLIM_INFINITY}) && map(512 * SIZE));
}

static void running_out_of_mappings_unreported(void) { give_up_ptrace(), running_out_of_mappings(); }

MAIN(SCENARIO(keeping_secrets), SCENARIO(reading_across_a_span_and_a_secret), SCENARIO(marking_a_span_unseen),
     SCENARIO(having_no_proc), SCENARIO(running_out_of_addresses), SCENARIO(running_out_of_data),
     SCENARIO(running_out_of_mappings), SCENARIO(copying_for_real), SCENARIO(setting_a_limit),
     SCENARIO(having_an_old_kernel), SCENARIO(having_huge_pages_everywhere), SCENARIO(asking_for_huge_pages),
     SCENARIO(exiting_after_an_unseen_fork), SCENARIO(forking_unseen_with_no_descriptors), SCENARIO(forking_unreported),
     SCENARIO(running_out_of_mappings_unreported), SCENARIO(locking_a_secret_of_two_copies),
     SCENARIO(forking_unreported_with_a_log), SCENARIO(tuning_malloc_for_huge_pages),
     SCENARIO(marking_unseen_with_no_proc), SCENARIO(mapping_in_an_unreported_child),
     SCENARIO(mapping_in_the_legacy_layout), SCENARIO(copying_in_front_of_the_decoy), SCENARIO(limiting_memory_unreported))
