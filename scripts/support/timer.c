// Usage: timer COMMAND [ARG]...
//
// For each byte on stdin, runs COMMAND once and prints the nanoseconds from its spawn to its
// reaping. It waits in between, so that scripts/bench can interleave timers in different sandboxes.

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

extern char **environ;

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc < 2)
        errx(2, "usage: timer COMMAND [ARG]...");

    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null < 0)
        err(1, "cannot open /dev/null");
    posix_spawn_file_actions_t streams;
    if ((errno = posix_spawn_file_actions_init(&streams)) ||
        (errno = posix_spawn_file_actions_adddup2(&streams, null, STDIN_FILENO)) ||
        (errno = posix_spawn_file_actions_adddup2(&streams, null, STDOUT_FILENO)))
        err(1, "cannot prepare the command's streams");

    while (getchar() != EOF) {
        pid_t child;
        int status;
        long long start = nanoseconds();
        if ((errno = posix_spawnp(&child, argv[1], &streams, NULL, argv + 1, environ)))
            err(1, "cannot run %s", argv[1]);
        if (waitpid(child, &status, 0) < 0)
            err(1, "cannot wait for %s", argv[1]);
        long long elapsed = nanoseconds() - start;

        if (WIFSIGNALED(status))
            errx(1, "%s died by signal %d", argv[1], WTERMSIG(status));
        if (WEXITSTATUS(status) != 0)
            errx(1, "%s exited with status %d", argv[1], WEXITSTATUS(status));
        printf("%lld\n", elapsed);
        fflush(stdout);
    }
    return 0;
}
