/* The process can do all that it could without zIO. */
#include "scenario.h"

#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/time.h>

static pid_t fork_by_number(void) { return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); }

static void fork_with(pid_t (*make_child)(void)) {
    char *buffer = elided(1), *other = input(SIZE, 4);
    pid_t child = make_child();
    if (!child) {
        assert(holds(buffer, SIZE, 1));
        memcpy(buffer, other, SIZE);
        _exit(!(writes_as(buffer, SIZE, 4) && holds(buffer, SIZE, 4)));
    }
    assert(succeeds(child) && holds(buffer, SIZE, 1) && holds(elided(2), SIZE, 2));
}

static void forking(void) {
    fork_with(fork), fork_with(_Fork), fork_with(fork_by_number);
    pid_t child = fork();
    if (!child) exit(!holds(elided(3), SIZE, 3));
    assert(succeeds(child));
}

static void forking_unseen(void) { fork_with(fork_unseen); }

static void spawning(void) {
    char *command = map(SIZE), *source = input(SIZE, 5);
    strcpy(source + SIZE / 2, "exit 0");
    memcpy(command, source, SIZE);
    char *arguments[] = {"sh", "-c", command + SIZE / 2, 0};
    pid_t child;
    assert(is_absent(arguments[2]) && !posix_spawnp(&child, "sh", 0, 0, arguments, environ) && succeeds(child));

    char *buffer = elided(6);
    if (!(child = vfork())) closefrom(3), dup2(0, 2041), _exit(buffer[SIZE / 2] != byte_of(6, SIZE / 2));
    assert(succeeds(child) && writes_as(buffer, SIZE, 6));
    memcpy(command, source, SIZE);
    execvp("sh", arguments);
    abort();
}

static void closing_everything(void) {
    char *buffer = elided(7);
    for (int fd = 3; fd < 3000; fd++) close(fd);
    closefrom(3);
    assert(!close_range(3, ~0u, 0) && !syscall(SYS_close_range, 3, ~0u, 0));
    for (int fd = 3; fd < 3000; fd++) syscall(SYS_close, fd);
    for (int fd = 3; fd < 3000; fd++) assert((dup2(0, fd) == fd && !close(fd)) || errno == EBADF);
    assert(is_absent(buffer + SIZE / 2) && holds(buffer, SIZE, 7) && holds(elided(8), SIZE, 8));
}

static void closing_unseen(void) {
    char *touched = elided(9), *inherited = elided(10), *source = input(SIZE, 12);
    assert(!bare(SYS_close_range, 3, ~0u, 0, 0, 0));
    int last = 3;
    while (last < 2100 && bare(SYS_dup3, 0, last, 0, 0, 0) == last) last++;
    for (int fd = 3; fd < 20; fd++) close(fd);
    assert(holds(touched, SIZE, 9) && holds(memcpy(map(SIZE), source, SIZE), SIZE, 12));
    pid_t child = fork();
    if (!child) _exit(!holds(inherited, SIZE, 10));
    assert(succeeds(child));
    for (int fd = 20; fd < last; fd++) assert(fcntl(fd, F_GETFD) == 0);
}

static void become_nobody(void) { assert(!setgroups(0, 0) && !setgid(65534) && !setuid(65534)); }

static void dropping_root(void) {
    char *before = elided(11);
    assert(!chroot("/proc/self/fdinfo"));
    become_nobody();
    assert(holds(before, SIZE, 11) && holds(elided(12), SIZE, 12));
}

static void dropping_root_first(void) {
    become_nobody();
    assert(holds(elided(13), SIZE, 13));
}

static void leaving_namespaces(void) {
    int mounts = open("/proc/self/ns/mnt", O_RDONLY);
    char *buffer = map(SIZE);
    for (int round = 0; round < 50; round++) elide_into(buffer, SIZE / 8, 14), assert(!setns(mounts, CLONE_NEWNS));
    elide_into(buffer, SIZE, 15);
    assert(entries_in("/proc/self/task") == 2 && !unshare(CLONE_NEWUSER) && holds(buffer, SIZE, 15));
    assert(!unshare(CLONE_NEWPID) && holds(memcpy(map(SIZE), buffer, SIZE), SIZE, 15));
}

static void filter(unsigned verdict) {
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, verdict),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    assert(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(program), program}));
}

static void copying(void) { assert(holds(memcpy(map(SIZE), input(SIZE, 16), SIZE), SIZE, 16)); }

static void sandboxing(void) {
    char *buffer = elided(17);
    filter(SECCOMP_RET_KILL_PROCESS);
    copying();
    assert(holds(buffer, SIZE, 17));
}

static void refused(void) {
    filter(SECCOMP_RET_ERRNO | EPERM);
    execl("/proc/self/exe", "process", "copying", (char *)0);
    abort();
}

static void inheriting_a_filter(void) {
    filter(SECCOMP_RET_KILL_PROCESS);
    execl("/proc/self/exe", "process", "copying", (char *)0);
    abort();
}

static char *relayed[3], *touched_by_handler, *handler_source;
static volatile sig_atomic_t signals;
static sigjmp_buf restart;

static void copy_and_touch(int signal) {
    (void)signal;
    assert(((volatile char *)touched_by_handler)[70000] == byte_of(18, 70000));
    memcpy(touched_by_handler, handler_source, SIZE / 8);
    if (++signals == 400) siglongjmp(restart, 1);
}

static void interrupted_copies(void) {
    for (int i = 0; i < 3; i++) relayed[i] = elide_into(map(SIZE) + 100 * i + 1, SIZE / 2, 20);
    touched_by_handler = elided(18), handler_source = input(SIZE, 18);
    signal(SIGALRM, copy_and_touch);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, 0);
    if (!sigsetjmp(restart, 1))
        for (unsigned hop = 0;; hop++) {
            memcpy(relayed[(hop + 1) % 3], relayed[hop % 3], SIZE / 2);
            if (hop % 64 == 0) memcpy(touched_by_handler, handler_source, SIZE / 8);
        }
    signal(SIGALRM, SIG_IGN);
    for (int i = 0; i < 3; i++) assert(writes_as(relayed[i], SIZE / 2, 20) && holds(relayed[i], SIZE / 2, 20));
}

static void *outlive_main(void *buffer) {
    usleep(20000);
    assert(holds(buffer, SIZE, 21));
    return 0;
}

static void ending_by_pthread_exit(void) {
    pthread_t last;
    pthread_create(&last, 0, outlive_main, elided(21));
    pthread_exit(0);
}

static void few_copies(void) {
    int descriptors = entries_in("/proc/self/fd");
    for (int round = 0; round < 4; round++) copying();
    assert(entries_in("/proc/self/task") == 1 && entries_in("/proc/self/fd") == descriptors);
}

/* Passes a message along five buffers, and reads `reads` of them. */
static void pass_on(int file, char *buffers, int reads) {
    assert(pread(file, buffers, SIZE / 4, 0) == SIZE / 4);
    for (int i = 1; i < 5; i++) memcpy(buffers + i * SIZE, buffers + (i - 1) * SIZE, SIZE / 4);
    for (int i = 0; i < reads; i++)
        for (size_t at = 0; at < SIZE / 4; at += PAGE) assert(((volatile char *)buffers)[(4 - i) * SIZE + at] == byte_of(22, at));
}

static void reading_the_last_buffer(void) {
    char *buffers = map(5 * SIZE);
    int file = file_of(SIZE, 22);
    /* However the trials turn out, each begins by eliding. */
    for (int rounds = 0; rounds < 200; rounds += is_absent(buffers + 3 * SIZE + SIZE / 8)) pass_on(file, buffers, 1);
}

static void losing_then_winning(void) {
    char *buffers = memset(map(200 * SIZE), 1, 200 * SIZE);
    int file = file_of(SIZE, 22);
    for (int round = 0; round < 400; round++) pass_on(file, buffers + round % 39 * 5 * SIZE + round / 39 * SIZE / 16, 5);
    buffers = map(5 * SIZE);
    /* This ends only if zIO tries again. */
    do pass_on(file, buffers, 0);
    while (!is_absent(buffers + 4 * SIZE + SIZE / 8));
}

MAIN(SCENARIO(forking), SCENARIO(forking_unseen), SCENARIO(spawning), SCENARIO(closing_everything),
     SCENARIO(closing_unseen), SCENARIO(dropping_root), SCENARIO(dropping_root_first), SCENARIO(leaving_namespaces),
     SCENARIO(copying), SCENARIO(sandboxing), SCENARIO(refused), SCENARIO(interrupted_copies),
     SCENARIO(ending_by_pthread_exit), SCENARIO(few_copies), SCENARIO(reading_the_last_buffer),
     SCENARIO(losing_then_winning), SCENARIO(inheriting_a_filter))
