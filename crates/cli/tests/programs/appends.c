/* Under --persist, a program finds its files whole, whatever it does to them. It runs in the directory. */
#include "../../../zio/tests/programs/scenario.h"

#include <aio.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#define PIECE ((size_t)100003)

/* Every file that `append` writes is a prefix of this one, which stands for the network. */
#define STREAM (400 * PIECE)
static int stream;
static char *received, *kept;

/* The length that another process would see. */
static size_t real_length(int file) {
    struct stat status;
    assert(!bare(SYS_fstat, file, (long)&status, 0, 0, 0));
    return status.st_size;
}

static char *receive(size_t from, size_t size) {
    if (!stream) stream = file_of(STREAM, 0), received = map(2 * PIECE), kept = map(2 * PIECE);
    assert(pread(stream, received, size, from) == (ssize_t)size);
    return memcpy(kept + 7, received, size);
}

typedef struct {
    int fd;
    size_t length;
} File;

static ssize_t try_append(File *file) {
    ssize_t count = write(file->fd, receive(file->length, PIECE), PIECE);
    return file->length += count > 0 ? count : 0, count;
}

static void append(File *file) { assert(try_append(file) == (ssize_t)PIECE); }

/* Appends until the end of the file is in the log alone. After some calls the log rests for a second. */
static void get_ahead(File *file) {
    for (append(file); real_length(file->fd) == file->length; append(file)) usleep(50000);
}

static File logged(const char *name, int flags) {
    File file = {open(name, O_CREAT | O_TRUNC | flags, 0600), 0};
    return get_ahead(&file), file;
}

static int reads_whole(int fd, size_t length) {
    char *bytes = map(length + 1);
    int right = pread(fd, bytes, length + 1, 0) == (ssize_t)length && holds(bytes, length, 0);
    return munmap(bytes, length + 1), right;
}

static int is_plain(const File *file) { return real_length(file->fd) == file->length; }

/* `check` must hold of a file whose end is in the log. */
#define AHEAD(check) (get_ahead(&file), assert(check))

static void looking(void) {
    File file = logged("file", O_RDWR | O_APPEND);
    struct stat status;
    struct statx more;
    char last;
    int copy = memfd_create("copy", 0), other = open("file", O_RDONLY);
    AHEAD(!fstat(file.fd, &status) && (size_t)status.st_size == file.length);
    AHEAD(!stat("file", &status) && (size_t)status.st_size == file.length);
    AHEAD(!lstat("./file", &status) && (size_t)status.st_size == file.length);
    AHEAD(!fstatat(other, "", &status, AT_EMPTY_PATH) && (size_t)status.st_size == file.length);
    AHEAD(!syscall(SYS_fstat, other, &status) && (size_t)status.st_size == file.length);
    AHEAD(!statx(AT_FDCWD, "file", 0, STATX_SIZE, &more) && more.stx_size == file.length);
    AHEAD((size_t)lseek(other, 0, SEEK_END) == file.length);
    AHEAD((size_t)lseek(file.fd, 0, SEEK_CUR) == file.length);
    AHEAD(preadv(other, &(struct iovec){&last, 1}, 1, file.length - 1) == 1 && last == byte_of(0, file.length - 1));
    AHEAD(reads_whole(file.fd, file.length));
    AHEAD((size_t)sendfile(copy, other, &(off_t){0}, STREAM) == file.length && reads_whole(copy, file.length));
    AHEAD(!fsync(file.fd) && !fdatasync(other));
}

static void changing(void) {
    File file = logged("file", O_RDWR);
    char first = byte_of(0, 0);
    AHEAD(reads_whole(open("file", O_RDONLY), file.length));
    AHEAD(holds(mmap(0, file.length, PROT_READ, MAP_SHARED, file.fd, 0), file.length, 0));
    file = logged("second", O_RDWR);
    AHEAD(pwrite(file.fd, &first, 1, 0) == 1 && is_plain(&file));
    AHEAD(!link("second", "alias") && is_plain(&file));
    AHEAD(!ftruncate(file.fd, file.length -= 9) && reads_whole(file.fd, file.length));
    assert((size_t)lseek(file.fd, 0, SEEK_END) == file.length);
    AHEAD(!truncate("alias", file.length -= 9) && reads_whole(file.fd, file.length));
    assert((size_t)lseek(file.fd, 0, SEEK_END) == file.length);
    AHEAD(!mkdir("folder", 0700) && !rename("second", "folder/moved") && is_plain(&file));
    AHEAD(!rename("folder", "moved") && is_plain(&file));
    AHEAD(!close(dup(file.fd)) && is_plain(&file));
    AHEAD(!unlink("moved/moved") && is_plain(&file));
    append(&file);
    assert(reads_whole(file.fd, file.length));
}

/* A rest lasts a second, so these appends would be logged if anything allowed it. */
static void check_stays_plain(File *file) {
    for (int round = 0; round < 15; round++) append(file), assert(is_plain(file)), usleep(100000);
}

static void locking(void) {
    int pid_file = creat("pid", 0600);
    File file = logged("file", O_RDWR);
    AHEAD(!lockf(pid_file, F_LOCK, 0) && is_plain(&file));
    AHEAD(!close(pid_file) && is_plain(&file));
    check_stays_plain(&file);
}

/* The library does not see the locks being taken, as if they were inherited or another process's. */
static void finding_locks(void) {
    struct flock whole = {.l_type = F_RDLCK};
    for (int kind = 0; kind < 3; kind++) {
        File file = {open((char[]){'a' + kind, 0}, O_CREAT | O_RDWR, 0600), 0};
        if (kind == 0) assert(!bare(SYS_flock, file.fd, LOCK_SH, 0, 0, 0));
        else assert(!bare(SYS_fcntl, file.fd, kind == 1 ? F_SETLK : F_OFD_SETLK, (long)&whole, 0, 0));
        check_stays_plain(&file);
    }
    logged("file", O_RDWR);
}

static void streams(void) {
    File file = logged("file", O_RDWR | O_APPEND);
    FILE *reader = fopen("file", "r");
    append(&file);
    char *bytes = map(STREAM);
    assert(fread(bytes, 1, STREAM, reader) == file.length && holds(bytes, file.length, 0) && !fclose(reader));
    AHEAD(dprintf(file.fd, "%c", byte_of(0, file.length++)) == 1 && reads_whole(file.fd, file.length));
    get_ahead(&file);
    struct aiocb request = {.aio_fildes = file.fd, .aio_buf = bytes, .aio_nbytes = STREAM};
    assert(!aio_read(&request) && !aio_suspend(&(const struct aiocb *){&request}, 1, 0));
    assert((size_t)aio_return(&request) == file.length && holds(bytes, file.length, 0));
}

static int has_length(size_t length) {
    char command[99];
    sprintf(command, "test $(env -u LD_PRELOAD wc -c <file) = %zu", length);
    return system(command) == 0;
}

static void children(void) {
    File file = logged("file", O_RDWR | O_APPEND);
    pid_t child = fork();
    if (!child) append(&file), _exit(!reads_whole(file.fd, file.length));
    assert(succeeds(child));
    file.length += PIECE;
    AHEAD(has_length(file.length));
    assert(reads_whole(file.fd, file.length));
}

static void bad_writes(void) {
    File file = logged("file", O_WRONLY | O_APPEND);
    int reader = open("file", O_RDONLY);
    char *unreadable = mmap(0, PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    AHEAD(write(file.fd, unreadable, PIECE) == -1 && errno == EFAULT);
    AHEAD(write(reader, receive(0, PIECE), PIECE) == -1 && errno == EBADF);
    AHEAD(write(file.fd, "", 0) == 0 && reads_whole(reader, file.length));
}

static void background(void) {
    File file = logged("file", O_RDWR);
    while (!is_plain(&file)) usleep(10000);
    /* Several times what the log holds. */
    for (int round = 0; round < 8; round++) {
        assert(!ftruncate(file.fd, file.length = 0) && !lseek(file.fd, 0, SEEK_SET));
        while (file.length < STREAM) append(&file);
        assert(reads_whole(file.fd, STREAM));
    }
}

static void *append_records(void *argument) {
    char *record = input(PIECE, 0), *copy = map(PIECE);
    struct stat status;
    for (size_t count = 1; count <= 100; count++) {
        assert(write(*(int *)argument, memcpy(copy, record, PIECE), PIECE) == (ssize_t)PIECE);
        if (count % 7 == 0) assert(!fstat(*(int *)argument, &status) && (size_t)status.st_size >= count * PIECE);
        if (count % 11 == 0) assert(!fsync(*(int *)argument));
        if (count % 31 == 0) assert(!close(open("file", O_RDONLY)));
    }
    return 0;
}

static int shared;
static volatile sig_atomic_t interruptions;
static void append_in_handler(int signal) { interruptions += write(shared, kept, PIECE) == (ssize_t)PIECE && signal; }

static void threads(void) {
    pthread_t writers[4];
    memmove(kept = map(PIECE), input(PIECE, 0), PIECE);
    shared = open("file", O_CREAT | O_RDWR | O_APPEND, 0600);
    signal(SIGUSR1, append_in_handler);
    for (size_t i = 0; i < COUNT(writers); i++) pthread_create(&writers[i], 0, append_records, &shared);
    for (int sent = 0; sent < 20; sent++) pthread_kill(writers[0], SIGUSR1), usleep(1000);
    for (size_t i = 0; i < COUNT(writers); i++) pthread_join(writers[i], 0);
    size_t records = 100 * COUNT(writers) + interruptions;
    char *record = map(PIECE);
    assert((size_t)lseek(shared, 0, SEEK_END) == records * PIECE);
    while (records--) assert(pread(shared, record, PIECE, records * PIECE) == (ssize_t)PIECE && holds(record, PIECE, 0));
}

/* The same calls go to a file in the directory and to one outside, and must have the same results. */
static void random_calls(void) {
    int flags[] = {O_APPEND, 0, O_APPEND | O_DSYNC, 0};
    char *ours = map(SIZE), *theirs = map(SIZE);
    for (size_t seed = 0; seed < 3 * COUNT(flags); seed++) {
        int file = open("file", O_CREAT | O_TRUNC | O_RDWR | flags[seed % COUNT(flags)], 0600);
        int model = memfd_create("model", 0);
        struct stat own, other;
        assert(!fcntl(model, F_SETFL, flags[seed % COUNT(flags)]));
        srand(seed);
#define BOTH(call, ...) assert(call(file, ##__VA_ARGS__) == call(model, ##__VA_ARGS__))
        for (int step = 0; step < 300; step++) {
            size_t size = rand() % (rand() % 3 ? 2 * PIECE - 7 : 99), length = real_length(model);
            off_t place = rand() % 2 ? length : rand() % (length + 9);
            char *data = receive(rand() % PIECE, size);
            struct iovec parts[] = {{"head", 4}, {data, size}, {0, 0}, {received, size / 2}};
            if (rand() % 8 == 0) data[size / 2] ^= 2;
            ssize_t count;
            switch (rand() % 20) {
            case 0: BOTH(pwrite, data, size, place); break;
            case 1: BOTH(pwritev2, parts, 4, -1, 0); break;
            case 2: BOTH(ftruncate, place); break;
            case 3: BOTH(lseek, place, SEEK_SET); break;
            case 4 ... 6: BOTH(lseek, 0, SEEK_END); break;
            case 7: BOTH(lseek, 0, SEEK_CUR); break;
            case 8: BOTH(fsync); break;
            case 9: assert(!fstat(file, &own) && !fstat(model, &other) && own.st_size == other.st_size); break;
            case 10: assert((count = read(file, ours, size)) == read(model, theirs, size) && !memcmp(ours, theirs, count)); break;
            case 11 ... 13: BOTH(writev, parts, 4); break;
            default: BOTH(write, data, size);
            }
        }
        for (ssize_t count = 1, at = 0; count; at += count)
            assert((count = pread(file, ours, SIZE, at)) == pread(model, theirs, SIZE, at) && !memcmp(ours, theirs, count));
        close(file), close(model);
    }
}

static void full_disk(void) {
    File file = logged("file", O_RDWR | O_APPEND);
    int filler = open("filler", O_CREAT | O_WRONLY, 0600);
    while (bare(SYS_write, filler, (long)map(PAGE), PAGE, 0, 0) > 0)
        for (size_t size = 1 << 24; size > PAGE; size /= 2) bare(SYS_fallocate, filler, 0, real_length(filler), size, 0);
    while (try_append(&file) > 0) usleep(20000);
    assert(errno == ENOSPC && fsync(file.fd) == -1 && errno == ENOSPC);
    assert(!ftruncate(filler, 0));
    append(&file);
    assert(!fsync(file.fd) && reads_whole(file.fd, file.length));
}

/* Each of these leaves `file`, and in `length` how long it should be. */
static void get_ready_to_end(void) {
    int note = open("length", O_CREAT | O_WRONLY, 0600);
    File file = logged("file", O_WRONLY);
    assert(!fsync(file.fd) && write(note, &file.length, sizeof file.length) > 0 && !is_plain(&file));
}

static void exiting(void) { get_ready_to_end(), exit(0); }
static void exiting_at_once(void) { get_ready_to_end(), _exit(0); }
static void ending_the_last_thread(void) { get_ready_to_end(), pthread_exit(0); }
static void executing(void) { get_ready_to_end(), execlp("true", "true", NULL), abort(); }
static void dropping_root(void) { get_ready_to_end(), assert(!setuid(65534)); }
static void being_killed(void) { get_ready_to_end(), raise(SIGKILL); }

static void raise_again(int signal) { raise(signal); }
static void being_terminated(void) { get_ready_to_end(), kill(getpid(), SIGTERM), pause(); }
static void getting_a_real_time_signal(void) { get_ready_to_end(), raise(SIGRTMAX); }
static void crashing(void) { setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), get_ready_to_end(), *(volatile int *)8 = 0; }
static void raising_from_a_one_shot_handler(void) { sysv_signal(SIGINT, raise_again), get_ready_to_end(), raise(SIGINT); }

static void breaking_a_pipe(void) {
    int ends[2];
    assert(signal(SIGPIPE, SIG_IGN) != SIG_ERR && !pipe(ends) && !close(ends[0]));
    get_ready_to_end();
    assert(signal(SIGPIPE, SIG_DFL) == SIG_IGN && signal(SIGPIPE, SIG_DFL) == SIG_DFL && write(ends[1], "", 1));
}

static void appending_plainly(void) {
    File file = {creat("plain", 0600), 0};
    for (int round = 0; round < 5; round++) append(&file), assert(is_plain(&file));
}

static void checking(void) {
    size_t length;
    assert(read(open("length", O_RDONLY), &length, sizeof length) > 0 && reads_whole(open("file", O_RDONLY), length));
}

MAIN(SCENARIO(looking), SCENARIO(changing), SCENARIO(streams), SCENARIO(children), SCENARIO(bad_writes),
     SCENARIO(background), SCENARIO(threads), SCENARIO(random_calls), SCENARIO(full_disk), SCENARIO(exiting),
     SCENARIO(exiting_at_once), SCENARIO(ending_the_last_thread), SCENARIO(executing), SCENARIO(dropping_root),
     SCENARIO(being_killed), SCENARIO(checking), SCENARIO(locking), SCENARIO(finding_locks), SCENARIO(being_terminated),
     SCENARIO(getting_a_real_time_signal), SCENARIO(crashing), SCENARIO(raising_from_a_one_shot_handler),
     SCENARIO(breaking_a_pipe), SCENARIO(appending_plainly))
