// Preloaded, it kills the process DOOMED as soon as a connection has reached that one's backlog.

#include <dlfcn.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

extern "C" int connect(int socket, const sockaddr* address, socklen_t bytes) {
  const auto real = reinterpret_cast<decltype(connect)*>(dlsym(RTLD_NEXT, "connect"));
  const int outcome = real(socket, address, bytes), why = errno;
  if (const char* doomed = getenv("DOOMED"); doomed && kill(atoi(doomed), SIGKILL) == 0) {
    unsetenv("DOOMED");
    usleep(300'000);
  }
  errno = why;
  return outcome;
}
