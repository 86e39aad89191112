/* Usage: connections HOST PORT COUNT
 *        connections HOST PORT
 *
 * Makes COUNT connections in turn. For each it looks HOST up, connects, sends a byte and reads the answer.
 * Without COUNT it is the server, and prints a line once it listens.
 */
#include <err.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static int open_socket(char **argv, int (*attach)(int, const struct sockaddr *, socklen_t))
{
    struct addrinfo hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM}, *found;
    if (getaddrinfo(argv[1], argv[2], &hints, &found) != 0)
        errx(1, "cannot resolve %s", argv[1]);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (attach(fd, found->ai_addr, found->ai_addrlen) != 0)
        err(1, "%s", argv[1]);
    freeaddrinfo(found);
    return fd;
}

int main(int argc, char **argv)
{
    char byte = 0;
    if (argc == 4) {
        for (int left = atoi(argv[3]); left > 0; left--) {
            int server = open_socket(argv, connect);
            if (write(server, &byte, 1) != 1 || read(server, &byte, 1) != 1 || read(server, &byte, 1) != 0)
                errx(1, "no answer");
            close(server);
        }
        return 0;
    }
    if (argc != 3)
        return 2;
    int listener = open_socket(argv, bind);
    if (listen(listener, SOMAXCONN) != 0 || puts("ready") < 0 || fflush(stdout) != 0)
        err(1, "listen");
    for (;;) {
        int client = accept(listener, NULL, NULL);
        if (read(client, &byte, 1) == 1 && write(client, &byte, 1) != 1)
            warn("write");
        close(client);
    }
}
