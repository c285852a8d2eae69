#include "client/cli/screen.h"

#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

static struct termios original;
static bool reads_keys;

bool screen_enter(void)
{
    if (!isatty(STDOUT_FILENO))
        return false;
    static char frame[1 << 16];
    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    reads_keys = tcgetattr(STDIN_FILENO, &original) == 0;
    struct termios raw = original;
    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    /* Ctrl-Z would leave the shell on this screen. */
    raw.c_cc[VSUSP] = raw.c_cc[VQUIT] = _POSIX_VDISABLE;
    if (reads_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    fputs("\033[?1049h\033[?25l", stdout);
    return true;
}

void screen_leave(void)
{
    fputs("\033[?25h\033[?1049l", stdout);
    fflush(stdout);
    if (reads_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &original);
}

struct screen_size screen_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0)
        return (struct screen_size){80, SIZE_MAX};
    return (struct screen_size){size.ws_col ? size.ws_col : 80, size.ws_row ? size.ws_row : 24};
}

void screen_begin_frame(void)
{
    fputs("\033[H\033[J", stdout);
}

void screen_end_frame(void)
{
    fflush(stdout);
}

int screen_wait(int timeout_ms)
{
    struct pollfd keys = {.fd = reads_keys ? STDIN_FILENO : -1, .events = POLLIN};
    unsigned char key = 0;
    if (poll(&keys, 1, timeout_ms) > 0 && read(STDIN_FILENO, &key, 1) != 1)
        return 'q';
    return key;
}
