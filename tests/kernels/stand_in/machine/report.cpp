// Faults, each with the thread and the lines of the kernel that led to it.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace stand_in {

void print_position() {
  Dl_info kernel, caller;
  dladdr(reinterpret_cast<void*>(launch.entry), &kernel);
  void* frames[64];
  for (int i = 0, count = backtrace(frames, 64); i < count; ++i) {
    if (!dladdr(frames[i], &caller) || caller.dli_fbase != kernel.dli_fbase) continue;
    const auto call = static_cast<u8*>(frames[i]) - 1 - static_cast<u8*>(kernel.dli_fbase);
    fprintf(stderr, "@%tx %s\n", call, kernel.dli_fname);
  }
}

void fail(const char* format, ...) {
  if (self) fprintf(stderr, "block %u, thread %u: ", self->block->index, self->index);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  if (self) print_position();
  _exit(1);
}

void report_signals() {
  signal(SIGSEGV, [](int) { fail("access to an address that is in no buffer"); });
  signal(SIGFPE, [](int) { fail("integer division by zero"); });
  signal(SIGXCPU, [](int) { fail("still running after a minute of processor time"); });
  const rlimit seconds{60, 70};
  setrlimit(RLIMIT_CPU, &seconds);
}

}  // namespace stand_in

// The calls that `-fsanitize=alignment,bounds` puts into a kernel.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  stand_in::fail("misaligned access at %p", address);
}

extern "C" void __ubsan_handle_out_of_bounds(void*, long index) {
  stand_in::fail("index %d is outside its array", int(index));
}
