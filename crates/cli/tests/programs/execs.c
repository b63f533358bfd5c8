// Runs a program with an environment of one variable, in each way that libc has.
//
// Usage: execs PROGRAM [VARIABLE=VALUE]. The program is given nine arguments, more than fit in registers.
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define ARGUMENTS "program", "-u", "1", "-u", "2", "-u", "3", "-u", "4", (char *)0

int main(int count, char **words) {
    char *path = words[1], *arguments[] = {ARGUMENTS}, *environment[] = {count > 2 ? words[2] : "KEPT=1", 0};
    environ = environment;
    // A call that fails returns, with the stack as it was.
    if (execl("/none", ARGUMENTS) != -1 || execlp("none", ARGUMENTS) != -1) return 1;
    for (int way = 0; way < 10; way++) {
        pid_t child;
        if (way == 8) posix_spawn(&child, path, 0, 0, arguments, environment);
        else if (way == 9) posix_spawnp(&child, path, 0, 0, arguments, environment);
        else if ((child = vfork()) == 0) {
            if (way == 0) execl(path, ARGUMENTS);
            if (way == 1) execlp(path, ARGUMENTS);
            if (way == 2) execle(path, ARGUMENTS, environment);
            if (way == 3) execv(path, arguments);
            if (way == 4) execvp(path, arguments);
            if (way == 5) execve(path, arguments, environment);
            if (way == 6) execvpe(path, arguments, environment);
            if (way == 7) fexecve(open(path, O_RDONLY), arguments, environment);
            _exit(1);
        }
        int status;
        if (wait(&status) < 0 || status != 0 || environ != environment || environment[1]) return 1;
    }
}
