// jail kill|only NUMBER... -- PROGRAM...
// Runs a program under a seccomp filter that kills for those system calls, or for all others.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

int main(int count, char **words) {
    int kills_listed = !strcmp(words[1], "kill"), at = 2;
    unsigned listed = kills_listed ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ALLOW;
    unsigned others = kills_listed ? SECCOMP_RET_ALLOW : SECCOMP_RET_KILL_PROCESS;
    struct sock_filter rules[1024] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)}, *next = rules + 1;
    for (; at < count && strcmp(words[at], "--"); at++) {
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(words[at]), 0, 1);
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, listed);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, others);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){next - rules, rules})) return 125;
    execvp(words[at + 1], words + at + 1);
    return 127;
}
