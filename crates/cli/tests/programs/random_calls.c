// Makes a seeded random sequence of socket calls and prints every result, for comparing two stacks.
//
// Usage: random_calls FIRST_SEED SEEDS [PAUSE_MICROSECONDS]
// With a pause, each step waits for what it sent to arrive. Nothing printed depends on buffer
// capacities, port numbers or timers.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(...) ((int[]){__VA_ARGS__}[below(COUNT(((int[]){__VA_ARGS__})))])
#define SHOW(call, ...) (printf(__VA_ARGS__), show(call))

// A socket sends no more than BUDGET in all, so that no buffer fills.
enum { STEPS = 150, SLOTS = 6, SETS = 2, LONGEST = 5000, BUDGET = 30000, EDGE = 1000000 };

struct slot {
    int fd, *budget;
    bool refused;
};

static struct slot slots[SLOTS];
static int budgets[2 * STEPS], sockets_made;
static int listener, sets[SETS], file, probe[2], pause_microseconds;
static struct sockaddr_in open_port, closed_port;
static unsigned char noise[2 * LONGEST], inbox[LONGEST];
static uint64_t state;
static volatile sig_atomic_t sigpipes;

static unsigned below(unsigned limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static int some_of(const int *flags, size_t count, unsigned one_in) {
    int chosen = 0;
    for (size_t i = 0; i < count; i++)
        if (!below(one_in)) chosen |= flags[i];
    return chosen;
}
#define SOME_OF(one_in, ...) some_of((int[]){__VA_ARGS__}, COUNT(((int[]){__VA_ARGS__})), one_in)

static long show(long result) {
    if (result < 0) printf(" = %s", strerrorname_np(errno));
    else printf(" = %ld", result);
    return result;
}

static void require(bool holds, const char *what) {
    if (holds) return;
    printf("cannot %s: %s\n", what, strerror(errno));
    exit(1);
}

// Round trips on another connection stretch the pause when the machine is busy.
static void settle(void) {
    if (!pause_microseconds) return;
    for (int i = 0; i < 4; i++) {
        char byte = 0;
        require(write(probe[i % 2], &byte, 1) == 1 && read(probe[1 - i % 2], &byte, 1) == 1, "settle");
        if (i == 1) usleep(pause_microseconds);
    }
}

static int poll_now(int fd, int events) {
    struct pollfd entry = {fd, events, 0};
    poll(&entry, 1, 0);
    return entry.revents;
}

static void close_slot(struct slot *slot) {
    if (slot->fd < 0) return;
    switch (below(4)) {
    case 0: SHOW(syscall(SYS_close, slot->fd), " SYS_close(%d)", slot->fd); break;
    case 1: SHOW(close_range(slot->fd, slot->fd, 0), " close_range(%d)", slot->fd); break;
    default: SHOW(close(slot->fd), " close(%d)", slot->fd);
    }
    slot->fd = -1;
    settle();
}

static struct slot *vacancy(void) {
    for (int i = 0; i < SLOTS; i++)
        if (slots[i].fd < 0) return &slots[i];
    struct slot *slot = &slots[below(SLOTS)];
    close_slot(slot);
    return slot;
}

// Nagle's algorithm would make arrivals depend on the timer for delayed ACKs.
static void occupy(struct slot *slot, int fd) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *slot = (struct slot){fd, &budgets[sockets_made++], false};
    *slot->budget = BUDGET;
}

// A refused socket is the kernel's, and a set with ready sockets looks at those only now and then.
static void watch(struct slot *slot, int operation) {
    if (slot->refused) return;
    int set = sets[below(SETS)];
    unsigned events = SOME_OF(2, EPOLLIN, EPOLLOUT, EPOLLRDHUP) | PICK(0, 0, EPOLLET, EPOLLET, EPOLLONESHOT);
    struct epoll_event event = {events,
                                {.u64 = 100 * below(10000) + slot->fd + (events & EPOLLET ? EDGE : 0)}};
    SHOW(epoll_ctl(set, operation, slot->fd, &event), " epoll_ctl(%d, %d, %d, %#x, %lu)", set, operation,
         slot->fd, events, event.data.u64);
}

static void do_accept(struct slot *slot) {
    slot = vacancy();
    int flags = SOME_OF(2, SOCK_NONBLOCK, SOCK_CLOEXEC);
    struct sockaddr_storage peer;
    socklen_t length = PICK(0, 4, sizeof peer);
    int fd = SHOW(accept4(listener, (void *)&peer, &length, flags), " accept4(%#x)", flags);
    if (fd < 0) return;
    printf(" length %u", length);
    occupy(slot, fd);
}

static void do_connect(struct slot *slot) {
    slot = vacancy();
    int flags = SOME_OF(2, SOCK_NONBLOCK, SOCK_CLOEXEC);
    occupy(slot, SHOW(socket(AF_INET, SOCK_STREAM | flags, 0), " socket(%#x)", flags));
    bool refused = slot->refused = !below(8);
    if (!below(4)) watch(slot, EPOLL_CTL_ADD);
    SHOW(connect(slot->fd, (void *)(refused ? &closed_port : &open_port), sizeof open_port), " connect(%s)",
         refused ? "closed" : "open");
    settle();
    for (int again = below(3); again > 0 && !refused; again--)
        SHOW(connect(slot->fd, (void *)&open_port, sizeof open_port), " again");
    if (!refused && below(4)) do_accept(slot);
}

static size_t some_length(void) {
    return below(8) ? 1 + below(PICK(4, 100, LONGEST)) : 0;
}

static void split(struct iovec parts[3], unsigned char *bytes, size_t length) {
    size_t cut = below(length + 1);
    parts[0] = (struct iovec){bytes, cut};
    parts[1] = (struct iovec){NULL, 0};
    parts[2] = (struct iovec){bytes + cut, length - cut};
}

static void do_send(struct slot *slot) {
    size_t length = some_length() % (*slot->budget + 1);
    off_t offset = below(LONGEST);
    unsigned char *bytes = noise + offset;
    int fd = slot->fd, flags = SOME_OF(3, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_EOR);
    struct iovec parts[3];
    split(parts, bytes, length);
    struct mmsghdr message = {.msg_hdr = {.msg_iov = parts, .msg_iovlen = 3}};
    *slot->budget -= length;
    switch (below(8)) {
    case 0: SHOW(write(fd, bytes, length), " write(%d, %zu)", fd, length); break;
    case 1: SHOW(writev(fd, parts, 3), " writev(%d, %zu)", fd, length); break;
    case 2: SHOW(sendmsg(fd, &message.msg_hdr, flags), " sendmsg(%d, %zu, %#x)", fd, length, flags); break;
    case 3: SHOW(sendmmsg(fd, &message, 1, flags), " sendmmsg(%d, %zu, %#x)", fd, length, flags); break;
    case 4: SHOW(sendfile(fd, file, &offset, length), " sendfile(%d, %zu)", fd, length); break;
    case 5: SHOW(pwritev2(fd, parts, 3, -1, 0), " pwritev2(%d, %zu)", fd, length); break;
    case 6:
        SHOW(sendto(fd, bytes, length, flags, (void *)&closed_port, sizeof closed_port),
             " sendto(%d, %zu, %#x)", fd, length, flags);
        break;
    default: SHOW(send(fd, bytes, length, flags), " send(%d, %zu, %#x)", fd, length, flags);
    }
    printf(" offset %ld msg_len %u sigpipes %d", offset, message.msg_len, sigpipes);
}

static void set_option(int fd, int level, int name, int value) {
    SHOW(setsockopt(fd, level, name, &value, sizeof value), " setsockopt(%d, %d, %d, %d)", fd, level, name,
         value);
}

// A spliced socket learns that its peer is gone from the first write, even from one that is held back.
static void do_corked_send(struct slot *slot) {
    if (poll_now(slot->fd, POLLRDHUP)) return;
    bool cork = below(2);
    if (cork) set_option(slot->fd, IPPROTO_TCP, TCP_CORK, 1);
    SHOW(send(slot->fd, noise, 7, MSG_NOSIGNAL | (cork ? 0 : MSG_MORE)), " send_held(%d)", slot->fd);
    SHOW(send(slot->fd, noise + 7, 9, MSG_NOSIGNAL), " send");
    if (cork) set_option(slot->fd, IPPROTO_TCP, TCP_CORK, 0);
}

static bool may_wait(int fd, size_t length) {
    int queued = 0;
    ioctl(fd, FIONREAD, &queued);
    bool enough = queued > 0 && (size_t)queued >= length;
    return !(enough || fcntl(fd, F_GETFL) & O_NONBLOCK || poll_now(fd, POLLRDHUP));
}

static void do_receive(struct slot *slot) {
    size_t length = some_length();
    int fd = slot->fd, flags = SOME_OF(5, MSG_PEEK, MSG_WAITALL, MSG_TRUNC, MSG_DONTWAIT), form = below(7);
    if (may_wait(fd, length)) flags |= MSG_DONTWAIT, form = 3 + form % 4;
    struct iovec parts[3];
    struct sockaddr_storage from;
    char control[64];
    split(parts, memset(inbox, 0, sizeof inbox), length);
    struct mmsghdr message = {.msg_hdr = {&from, sizeof from, parts, 3, control, sizeof control, 0}};
    struct msghdr *header = &message.msg_hdr;
    switch (form) {
    case 0: SHOW(read(fd, inbox, length), " read(%d, %zu)", fd, length); break;
    case 1: SHOW(readv(fd, parts, 3), " readv(%d, %zu)", fd, length); break;
    case 2: SHOW(preadv2(fd, parts, 3, -1, 0), " preadv2(%d, %zu)", fd, length); break;
    case 3: SHOW(recvmsg(fd, header, flags), " recvmsg(%d, %zu, %#x)", fd, length, flags); break;
    case 4: SHOW(recvmmsg(fd, &message, 1, flags, NULL), " recvmmsg(%d, %zu, %#x)", fd, length, flags); break;
    case 5:
        SHOW(recvfrom(fd, inbox, length, flags, (void *)&from, &header->msg_namelen),
             " recvfrom(%d, %zu, %#x)", fd, length, flags);
        break;
    default: SHOW(recv(fd, inbox, length, flags), " recv(%d, %zu, %#x)", fd, length, flags);
    }
    uint32_t hash = 0;
    for (size_t i = 0; i < sizeof inbox; i++) hash = hash * 31 + inbox[i];
    printf(" hash %x name %u control %zu flags %#x msg_len %u", hash, header->msg_namelen,
           header->msg_controllen, header->msg_flags, message.msg_len);
}

static void do_shutdown(struct slot *slot) {
    int how = PICK(SHUT_RD, SHUT_WR, SHUT_WR, SHUT_WR, SHUT_RDWR);
    SHOW(shutdown(slot->fd, how), " shutdown(%d, %d)", slot->fd, how);
}

static void do_linger(struct slot *slot) {
    struct linger linger = {below(4) != 0, 0};
    SHOW(setsockopt(slot->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger), " linger(%d, %d)", slot->fd,
         linger.l_onoff);
}

// On a stream that has ended, Linux would answer with an edge that has no news in it.
static void do_low_water(struct slot *slot) {
    if (poll_now(slot->fd, POLLRDHUP)) return;
    set_option(slot->fd, SOL_SOCKET, SO_RCVLOWAT, PICK(0, 1, 3, 50, 2000));
}

static void do_duplicate(struct slot *slot) {
    struct slot *to = &slots[below(SLOTS)];
    int fd = slot->fd, copy;
    if (to->fd >= 0 && below(2)) copy = SHOW(dup2(fd, to->fd), " dup2(%d, %d)", fd, to->fd);
    else if (to->fd >= 0) copy = SHOW(dup3(fd, to->fd, O_CLOEXEC), " dup3(%d, %d)", fd, to->fd);
    else if (below(2)) copy = SHOW(dup(fd), " dup(%d)", fd);
    else copy = SHOW(fcntl(fd, F_DUPFD_CLOEXEC, 40), " F_DUPFD_CLOEXEC(%d)", fd);
    if (copy >= 0) *to = (struct slot){copy, slot->budget, slot->refused};
}

static void do_blocking(struct slot *slot) {
    int fd = slot->fd, on = below(2);
    if (below(2)) SHOW(ioctl(fd, FIONBIO, &on), " FIONBIO(%d, %d)", fd, on);
    else SHOW(fcntl(fd, F_SETFL, on ? O_NONBLOCK : 0), " F_SETFL(%d, %d)", fd, on);
}

static void do_inspect(struct slot *slot) {
    int fd = slot->fd, value = -1;
    struct sockaddr_in name = {0};
    socklen_t length = sizeof value, name_length = sizeof name;
    switch (below(5)) {
    case 0: SHOW(ioctl(fd, FIONREAD, &value), " FIONREAD(%d)", fd); break;
    case 1: SHOW(getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, &length), " SO_ERROR(%d)", fd); break;
    case 2: SHOW(getpeername(fd, (void *)&name, &name_length), " getpeername(%d)", fd); break;
    case 3: SHOW(getsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &value, &length), " SO_RCVLOWAT(%d)", fd); break;
    default: SHOW(fcntl(fd, F_GETFL) << 1 | fcntl(fd, F_GETFD), " flags(%d)", fd);
    }
    printf(" value %d address %s", value, inet_ntoa(name.sin_addr));
}

static void do_poll(struct slot *slot) {
    (void)slot;
    struct pollfd entries[SLOTS + 1];
    for (int i = 0; i <= SLOTS; i++) {
        int events = SOME_OF(2, POLLIN, POLLOUT, POLLRDHUP, POLLPRI, POLLRDNORM, POLLWRNORM);
        entries[i] = (struct pollfd){i < SLOTS ? slots[i].fd : listener, events, -1};
    }
    SHOW(below(2) ? poll(entries, SLOTS + 1, 0) : ppoll(entries, SLOTS + 1, &(struct timespec){0}, NULL),
         " poll");
    for (int i = 0; i <= SLOTS; i++) printf(" %d:%x", entries[i].fd, entries[i].revents);
}

static void do_select(struct slot *slot) {
    fd_set wanted[3];
    for (int kind = 0; kind < 3; kind++) {
        FD_ZERO(&wanted[kind]);
        FD_SET(listener, &wanted[kind]);
        for (slot = slots; slot < slots + SLOTS; slot++)
            if (slot->fd >= 0 && below(4)) FD_SET(slot->fd, &wanted[kind]);
    }
    SHOW(select(64, &wanted[0], &wanted[1], &wanted[2], &(struct timeval){0}), " select");
    for (int kind = 0; kind < 3; kind++)
        for (int fd = 0; fd < 64; fd++)
            if (FD_ISSET(fd, &wanted[kind])) printf(" %c%d", "rwx"[kind], fd);
}

static void do_epoll_control(struct slot *slot) {
    watch(slot, PICK(EPOLL_CTL_ADD, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL));
}

static int by_data(const void *left, const void *right) {
    return (int)((struct epoll_event *)left)->data.u64 - (int)((struct epoll_event *)right)->data.u64;
}

// Edges come last, each marked with a tilde: a stack may report more of them than Linux does.
static void do_epoll_wait(struct slot *slot) {
    (void)slot;
    struct epoll_event events[64];
    int set = sets[below(SETS)], count = epoll_wait(set, events, COUNT(events), 0);
    require(count >= 0, "wait for events");
    qsort(events, count, sizeof *events, by_data);
    printf(" epoll_wait(%d)", set);
    for (struct epoll_event *event = events; event < events + count; event++)
        printf(" %s%lu:%x", event->data.u64 >= EDGE ? "~" : "", event->data.u64, event->events);
}

static void do_misuse(struct slot *slot) {
    int fd = slot->fd;
    static struct iovec too_many[1025];
    struct epoll_event event = {EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, {0}};
    switch (below(11)) {
    case 0: SHOW(shutdown(fd, 7), " shutdown(%d, 7)", fd); break;
    case 1: SHOW(accept(fd, NULL, NULL), " accept(%d)", fd); break;
    case 2: SHOW(lseek(fd, 0, SEEK_SET), " lseek(%d)", fd); break;
    case 3: SHOW(pread(fd, inbox, 1, 0), " pread(%d)", fd); break;
    case 4: SHOW(readv(fd, too_many, COUNT(too_many)), " long_readv(%d)", fd); break;
    case 5: SHOW(accept4(listener, NULL, NULL, 1), " accept4(1)"); break;
    case 6: SHOW(epoll_ctl(sets[0], EPOLL_CTL_ADD, fd, &event), " exclusive_one_shot(%d)", fd); break;
    case 7: SHOW(epoll_ctl(fd, EPOLL_CTL_DEL, listener, NULL), " epoll_ctl_on(%d)", fd); break;
    case 8: SHOW(getpeername(fd, (void *)inbox, &(socklen_t){-1}), " negative_length(%d)", fd); break;
    case 9: SHOW(recv(listener, inbox, 1, 0), " recv(listener)"); break;
    default: SHOW(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, inbox, 1), " short_option(%d)", fd);
    }
}

// The child's calls act on the same connections, and its exit must disturb none.
static void do_fork(struct slot *slot) {
    static void (*const calls[])(struct slot *) = {do_send, do_receive, close_slot, do_blocking, do_poll};
    if (*slot->budget < LONGEST) return;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        printf(" child:");
        calls[below(COUNT(calls))](slot);
        fflush(stdout);
        if (below(2)) exit(0);
        _exit(0);
    }
    int status;
    require(waitpid(child, &status, 0) == child, "wait");
    *slot->budget -= LONGEST;
    printf(" status %d", status);
}

// The child is killed while it holds every socket, so it cannot say that it has let go of them.
static void do_kill(struct slot *slot) {
    if (below(4)) return;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) pause();
    if (below(2)) close_slot(slot);
    kill(child, SIGKILL);
    printf(" killed %d", waitpid(child, NULL, 0) == child);
}

// tasio gives a connection back for this option, and takes it over again at a later call. Linux changes nothing.
static void do_switch(struct slot *slot) {
    int mark = 1;
    if (poll_now(slot->fd, POLLRDHUP)) return;
    getsockopt(slot->fd, SOL_SOCKET, SO_RCVLOWAT, &mark, &(socklen_t){sizeof mark});
    set_option(slot->fd, SOL_SOCKET, SO_RCVLOWAT, mark);
}

static void *call_in_thread(void *slot) {
    static void (*const calls[])(struct slot *) = {do_send, do_receive, do_switch, close_slot, do_epoll_wait};
    printf(" thread:");
    calls[below(COUNT(calls))](slot);
    return NULL;
}

static void do_thread(struct slot *slot) {
    pthread_t thread;
    require(!pthread_create(&thread, NULL, call_in_thread, slot) && !pthread_join(thread, NULL), "use a thread");
}

static const struct {
    unsigned weight;
    void (*call)(struct slot *);
} steps[] = {
    {4, do_connect},  {2, do_accept},      {20, do_send},          {2, do_corked_send}, {20, do_receive},
    {3, do_shutdown}, {3, close_slot},     {1, do_linger},         {2, do_low_water},   {2, do_duplicate},
    {2, do_blocking}, {8, do_inspect},     {5, do_poll},           {2, do_select},      {2, do_misuse},
    {1, do_fork},     {10, do_epoll_wait}, {10, do_epoll_control}, {1, do_kill},        {6, do_switch},
    {3, do_thread},
};

static void take_step(void) {
    unsigned total = 0, index = 0;
    for (size_t i = 0; i < COUNT(steps); i++) total += steps[i].weight;
    for (unsigned left = below(total); left >= steps[index].weight; index++) left -= steps[index].weight;
    struct slot *slot = &slots[below(SLOTS)];
    (slot->fd < 0 ? do_connect : steps[index].call)(slot);
    settle();
}

static int bind_any_port(struct sockaddr_in *address) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    require(!bind(fd, (void *)address, sizeof *address), "bind");
    require(!getsockname(fd, (void *)address, &(socklen_t){sizeof *address}), "name a socket");
    return fd;
}

static void count_sigpipe(int number) {
    (void)number;
    sigpipes++;
}

static void play(unsigned seed) {
    state = seed * 0x9e3779b97f4a7c15u;
    for (size_t i = 0; i < sizeof noise; i++) noise[i] = below(256);
    for (int i = 0; i < SLOTS; i++) slots[i].fd = -1;
    for (int i = 0; i < SETS; i++) sets[i] = epoll_create1(0);
    signal(SIGPIPE, count_sigpipe);
    file = fileno(tmpfile());
    require(write(file, noise, sizeof noise) == sizeof noise, "write a file");
    bind_any_port(&closed_port);
    listener = bind_any_port(&open_port);
    require(!listen(listener, STEPS), "listen");
    probe[0] = socket(AF_INET, SOCK_STREAM, 0);
    require(!connect(probe[0], (void *)&open_port, sizeof open_port), "connect");
    probe[1] = accept(listener, NULL, NULL);
    fcntl(listener, F_SETFL, O_NONBLOCK);
    epoll_ctl(sets[0], EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.u64 = listener}});
    for (int step = 0; step < STEPS; step++) {
        alarm(10);
        printf("%u.%d", seed, step);
        take_step();
        printf("\n");
    }
}

int main(int count, char **words) {
    require(count >= 3, "run without FIRST_SEED and SEEDS");
    if (count > 3) pause_microseconds = atoi(words[3]);
    setlinebuf(stdout);
    for (int first = atoi(words[1]), seed = first; seed < first + atoi(words[2]); seed++) {
        pid_t child = fork();
        if (child == 0) {
            play(seed);
            return 0;
        }
        int status;
        require(waitpid(child, &status, 0) == child, "wait");
        printf("%d.end status %d\n", seed, status);
    }
}
