// What the cases share. A file of cases lists them when given no argument, or runs the one named.
//
// Each case states what Linux does, and runs on the kernel too.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

// A MOMENT is a short pause, in microseconds. It proves nothing about another thread: `await_sleep` does.
enum { MOMENT = 30000, PATIENCE_MS = 10000 };

static struct {
    const char *name, *note;
    void (*run)(void);
} cases[64];
static int case_count;

#define NOTED_CASE(function, text)                                                                           \
    static void function(void);                                                                              \
    __attribute__((constructor)) static void add_##function(void) {                                          \
        cases[case_count++] = (typeof(*cases)){#function, text, function};                                   \
    }                                                                                                        \
    static void function(void)
// A case in which the service must carry every connection, or else must splice one.
#define CASE(function) NOTED_CASE(function, "")
#define CASE_THAT_MAY_FALL_BACK(function) NOTED_CASE(function, " may_fall_back")

static inline void compare(long found, long expected, const char *text, int line) {
    if (found == expected) return;
    dprintf(2, "line %d: %s is %ld, not %ld (errno: %m)\n", line, text, found, expected);
    _exit(1);
}
#define SAME(found, expected) compare((long)(found), (long)(expected), #found, __LINE__)
#define CHECK(condition) compare(!!(condition), true, #condition, __LINE__)
#define FAILS(call, number) (SAME(call, -1), compare(errno, number, "errno of " #call, __LINE__))

// The ends of the newest connection, and its listener.
static int near, far, server = -1;

static inline int dial(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (server < 0) {
        server = socket(AF_INET, SOCK_STREAM, 0);
        SAME(bind(server, (void *)&address, sizeof address), 0);
        SAME(listen(server, 512), 0);
    }
    SAME(getsockname(server, (void *)&address, &(socklen_t){sizeof address}), 0);
    int client = socket(AF_INET, SOCK_STREAM, 0);
    SAME(connect(client, (void *)&address, sizeof address), 0);
    return client;
}

static inline void open_connection(void) {
    near = dial();
    CHECK((far = accept(server, NULL, NULL)) >= 0);
}

static inline void put(int fd, const char *text) {
    SAME(write(fd, text, strlen(text)), strlen(text));
}

static inline void expect(int fd, const char *text) {
    char found[256] = "";
    SAME(recv(fd, found, strlen(text), MSG_WAITALL), strlen(text));
    if (strcmp(found, text)) dprintf(2, "found \"%s\" for \"%s\"\n", found, text), _exit(1);
}

static inline void expect_end(int fd) {
    SAME(read(fd, &(char){0}, 1), 0);
}

static inline void talk(int one, int other) {
    put(one, "ping"), expect(other, "ping"), put(other, "pong"), expect(one, "pong");
}

static inline int epoll_of(int fd) {
    int set = epoll_create1(0);
    SAME(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}), 0);
    return set;
}

static inline void await_readable(int fd) {
    SAME(poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS), 1);
}

static inline bool has_another_running_thread(pid_t process) {
    char path[64], state;
    bool found = false;
    sprintf(path, "/proc/%d/task", process);
    DIR *threads = opendir(path);
    CHECK(threads);
    for (struct dirent *entry; !found && (entry = readdir(threads));) {
        int thread = atoi(entry->d_name);
        sprintf(path, "/proc/%d/stat", thread);
        FILE *stat = thread && thread != gettid() ? fopen(path, "r") : NULL;
        if (!stat) continue;
        found = fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && strchr("RD", state);
        fclose(stat);
    }
    closedir(threads);
    return found;
}

// Waits until every thread of a process, other than the caller, has stopped spinning and sleeps.
static inline void await_sleep(pid_t process) {
    // The first sleep may be a short one on the way, such as for the service's answer.
    while (has_another_running_thread(process)) usleep(1000);
    usleep(MOMENT);
    while (has_another_running_thread(process)) usleep(1000);
}

// The thread blocks every signal, so that a process's signals all go to its first thread.
static inline pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    SAME(pthread_create(&thread, NULL, body, argument), 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    SAME(pthread_join(thread, &result), 0);
    return result;
}

static inline void reap(pid_t child) {
    int status;
    SAME(waitpid(child, &status, 0), child);
    SAME(status, 0);
}

// Every way of blocking until `far` is readable, or until the listener is.
enum wait { BY_READ, BY_RECVMSG, BY_ACCEPT, BY_POLL, BY_SELECT, BY_EPOLL, WAITS };

static inline long wait_by(enum wait way, int set) {
    char byte;
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(far, &readable);
    switch (way) {
    case BY_READ: return read(far, &byte, 1);
    case BY_RECVMSG:
        return recvmsg(far, &(struct msghdr){.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1}, 0);
    case BY_ACCEPT: return accept(server, NULL, NULL);
    case BY_POLL: return poll(&(struct pollfd){far, POLLIN, 0}, 1, -1);
    case BY_SELECT: return select(far + 1, &readable, NULL, NULL, NULL);
    default: return epoll_wait(set, &(struct epoll_event){0}, 1, -1);
    }
}

// Each case starts with a connection.
int main(int count, char **words) {
    for (int i = 0; i < case_count; i++) {
        if (count == 1) printf("%s%s\n", cases[i].name, cases[i].note);
        else if (!strcmp(words[1], cases[i].name)) return open_connection(), cases[i].run(), 0;
    }
    return count != 1;
}
